"""Finding a GPU through a simulated driver. The error codes come from NVIDIA's own bindings."""

import re

import pynvml
import pytest
from cuda.bindings import nvrtc
from cuda.bindings.driver import CUresult
from cuda.pathfinder import DynamicLibNotFoundError
from support.fake_driver import install_driver
from support.fake_machine import large_host, write_files

from headrace.backends.cuda.runtime import compiler, driver
from headrace.backends.cuda.runtime.kernel import CudaKernel, Target
from headrace.errors import DeviceError
from headrace.platform.gpus import Gpu, find_gpu
from headrace.sizes import GIB


@pytest.fixture
def find(monkeypatch, tmp_path):
    def find(vendor="0x10de", **simulated):
        card = "sys/bus/pci/devices/0000:01:00.0"
        write_files(tmp_path, {f"{card}/vendor": vendor, f"{card}/class": "0x030000"})
        install_driver(monkeypatch, **simulated)
        return find_gpu(tmp_path)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return find


@pytest.mark.parametrize(("version", "toolkit"), [(13000, 13), (13000, 12), (12000, 12)])
def test_a_driver_runs_the_packages_of_its_own_cuda_or_an_older_one(find, version, toolkit):
    assert find(version=version, toolkit=toolkit) == Gpu("Some GPU", 7 * GIB, 8 * GIB, (8, 6))


@pytest.mark.parametrize(
    ("simulated", "said"),
    [
        ({"init": CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH}, "differ in version.*reboot"),
        ({"init": CUresult.CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE}, "remove cuda-compat"),
        ({"init": CUresult.CUDA_ERROR_SYSTEM_NOT_READY}, "nvidia-fabricmanager"),
        ({"init": CUresult.CUDA_ERROR_STUB_LIBRARY}, "stub.*LD_LIBRARY_PATH"),
        ({"init": CUresult.CUDA_ERROR_NO_DEVICE}, "finds no device"),
        ({"init": CUresult.CUDA_ERROR_UNKNOWN}, "nvidia_uvm"),
        ({"init": CUresult.CUDA_ERROR_OPERATING_SYSTEM.value}, "CUDA error 304"),
        ({"missing": ["libcuda.so.1"]}, "libcuda.so.1 is missing"),
        ({"missing": ["triton"]}, r"triton is missing.*headrace\[cuda\]"),
        ({"missing": ["cuda"], "version": 12080}, r"headrace\[cuda12\]"),
        ({"missing": ["triton", "pip"]}, r"install Headrace again.*headrace\[cuda\]"),
        ({"version": 12080}, r"for CUDA 13; update the driver, or .*headrace\[cuda12\]"),
        ({"version": 11080, "toolkit": 12}, "driver 525 or later"),
        ({"version": 12020, "toolkit": 12, "capability": (9, 0)}, "driver 545 or later"),
        ({"capability": (7, 0)}, "older than Turing"),
        ({"nvml_error": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND}, "libnvidia-ml.so.1.*Not Found"),
    ],
)
def test_each_failure_is_named_with_its_remedy(find, simulated, said):
    assert re.search(said, find(**simulated).problem)


def test_a_hidden_card_is_told_from_none(find, monkeypatch):
    assert find(vendor="0x8086", init=CUresult.CUDA_ERROR_NO_DEVICE) is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES is ''" in find(init=CUresult.CUDA_ERROR_NO_DEVICE).problem
    assert find(vendor="0x8086", missing=["libcuda.so.1"]) is None


def test_unified_memory_is_found_although_nvml_has_no_figures(find, monkeypatch):
    large_host(monkeypatch)
    gpu = find(integrated=1, nvml_error=pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert (gpu.problem, gpu.unified, gpu.free_bytes) == (None, True, 60 * GIB)


def test_a_display_is_known_from_nvml_or_from_the_kernels_time_limit(find):
    assert find(display=1).has_display
    assert find(display=None, time_limit=1).has_display
    assert not find(display=None).has_display


def test_a_failure_while_running_is_named_too(monkeypatch):
    monkeypatch.setattr(
        driver.cu, "cuInit", lambda flags: (CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE,)
    )
    with pytest.raises(DeviceError, match="DEVICE_UNAVAILABLE: another process has it"):
        driver.Device()


def test_a_missing_compiler_and_a_card_too_new_for_it_are_named(monkeypatch):
    def missing():
        raise DynamicLibNotFoundError("libnvrtc")

    kernel, target = CudaKernel("prefetch.cuh", "EndRounds"), Target(990, 99 << 10, 1)
    with pytest.raises(DeviceError, match="does not know sm_990"):
        compiler.compile_kernel(kernel, target)
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", missing)
    with pytest.raises(DeviceError, match=r"libnvrtc is missing.*headrace\[cuda"):
        compiler.compile_kernel(kernel, target)
