"""Finding the GPU and reading its memory, without creating a CUDA context."""

import ctypes
import importlib.util
import os
import shlex
import sys
import time
from dataclasses import dataclass
from typing import Any

LEAST_CAPABILITY = (8, 0)
LEAST_DRIVER = 13000
INSTALL = f"install the cuda extra: {shlex.quote(sys.executable)} -m pip install 'headrace[cuda]'"
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    """`problem` says why it cannot be used, and what to do about that."""

    name: str
    free_bytes: int
    total_bytes: int
    capability: tuple[int, int]
    problem: str | None = None


def find_gpu() -> Gpu | None:
    """The first visible NVIDIA GPU. It asks the driver itself, so it works without the extra."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    name, bus = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    total, major, minor, version = ctypes.c_size_t(), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetPCIBusId(bus, len(bus), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), COMPUTE_CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), COMPUTE_CAPABILITY_MINOR, device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    capability = major.value, minor.value
    problem = _problem(capability, version.value)
    free = 0 if problem else _nvml().nvmlDeviceGetMemoryInfo(_handle(bus.value)).free
    return Gpu(name.value.decode(), free, total.value, capability, problem)


def process_gpu_bytes() -> int | None:
    """What the driver charges this process, context included; None where it does not say."""
    if importlib.util.find_spec("pynvml") is None:
        return None
    import pynvml

    try:
        nvml = _nvml()
        processes = [
            process
            for index in range(nvml.nvmlDeviceGetCount())
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(
                nvml.nvmlDeviceGetHandleByIndex(index)
            )
        ]
    except pynvml.NVMLError:
        return None
    own = [process.usedGpuMemory for process in processes if process.pid == os.getpid()]
    return sum(own) if own and None not in own else None


def link_bandwidth() -> float | None:
    """Bytes per second from pinned RAM to the GPU; None without a usable one."""
    if not (gpu := find_gpu()) or gpu.problem:
        return None
    from headrace.backends.cuda.runtime.driver import Device

    device, nbytes, copies = Device(), 64 << 20, 16
    try:
        source, target = device.allocate_pinned(nbytes), device.allocate(nbytes)
        device.upload(target, source)
        device.synchronize()
        started = time.perf_counter()
        for _ in range(copies):
            device.upload(target, source)
        device.synchronize()
        return copies * nbytes / (time.perf_counter() - started)
    finally:
        device.close()


def _problem(capability: tuple[int, int], driver_version: int) -> str | None:
    if capability < LEAST_CAPABILITY:
        return "it is older than Ampere (sm_80), the oldest that Headrace supports"
    if driver_version < LEAST_DRIVER:
        return "its driver is older than CUDA 13; install NVIDIA driver 580 or later"
    for package in ("cuda", "cuda.bindings", "triton", "pynvml"):
        if importlib.util.find_spec(package) is None:
            return f"the package {package} is missing; {INSTALL}"
    return None


def _nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _handle(bus: bytes) -> Any:
    return _nvml().nvmlDeviceGetHandleByPciBusId(bus)
