"""NVIDIA's driver and NVML, simulated as far as finding a GPU goes."""

import ctypes
import importlib.util
from types import SimpleNamespace

import pynvml

from headrace.platform import gpu_problems
from headrace.sizes import GIB


def install_driver(
    monkeypatch, *, init=0, version=13000, capability=(8, 6), integrated=0, time_limit=0,
    display=0, nvml_error=None, toolkit=13, missing=(), cards=1,
):  # fmt: skip
    """`missing` names libraries and packages."""
    attributes = {17: time_limit, 18: integrated, 75: capability[0], 76: capability[1]}

    def answer(value_of):
        return lambda out, *arguments: setattr(out._obj, "value", value_of(*arguments)) or 0

    driver = SimpleNamespace(
        cuInit=lambda flags: init,
        cuDeviceGet=lambda out, ordinal: 0 if ordinal < cards else 101,
        cuDeviceGetName=lambda name, *arguments: setattr(name, "value", b"Some GPU"),
        cuDeviceGetPCIBusId=lambda *arguments: 0,
        cuDeviceTotalMem_v2=answer(lambda device: 8 * GIB),
        cuDeviceGetAttribute=answer(lambda attribute, device: attributes[attribute]),
        cuDriverGetVersion=answer(lambda: version),
    )
    load, find = ctypes.CDLL, importlib.util.find_spec

    def library(name, *arguments):
        if name in missing:
            raise OSError(f"{name}: cannot open shared object file")
        return driver if name == "libcuda.so.1" else load(name, *arguments)

    def memory(handle):
        if nvml_error:
            raise pynvml.NVMLError(nvml_error)
        return SimpleNamespace(free=7 * GIB)

    def display_active(handle):
        if display is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return display

    monkeypatch.setattr(ctypes, "CDLL", library)
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name in missing else find(name)
    )
    monkeypatch.setattr(gpu_problems, "toolkit_major", lambda: toolkit)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByPciBusId", lambda bus: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetDisplayActive", display_active)
