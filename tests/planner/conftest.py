import pytest
from support.synthetic import hollow
from support.tiny_models import load_model


@pytest.fixture(scope="package")
def moe_path(tmp_path_factory):
    """Eight layers of the 2.4T model: 3.9 GiB of dense weights and 29 GiB of experts."""
    return hollow(tmp_path_factory.mktemp("moe"), "2.4t", "--layers=8", "--mtp")


@pytest.fixture(scope="package")
def moe(moe_path):
    return load_model(moe_path)


@pytest.fixture(scope="package")
def dense(tmp_path_factory):
    return load_model(hollow(tmp_path_factory.mktemp("dense"), "27b"))
