import pytest
from support.tiny_models import quick_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return quick_model(tmp_path_factory.mktemp("released"), "qwen3moe")
