import pytest
from support.emulation import EmulatedDevice

from headrace.platform.gpus import find_gpu


@pytest.fixture(scope="session")
def real_gpu():
    gpu = find_gpu()
    if gpu is None or gpu.problem:
        pytest.skip(f"no usable GPU: {gpu.problem}" if gpu else "no GPU")
    from headrace.backends.cuda.runtime.driver import Device

    keeps_the_context = Device()
    yield Device
    keeps_the_context.close()


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def new_device(request):
    """Makes a device: every test that takes this runs in emulation and on a GPU."""
    return EmulatedDevice if request.param == "emulated" else request.getfixturevalue("real_gpu")
