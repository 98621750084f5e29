"""Finding GPUs and reading their memory, without creating a CUDA context."""

import ctypes
import importlib.util
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from headrace.platform import gpu_problems
from headrace.platform.kernel_files import ROOT, read_text
from headrace.platform.memory import machine_memory

# Of CUdevice_attribute.
_KERNEL_EXEC_TIMEOUT, _INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 17, 18, 75, 76
_INVALID_DEVICE = 101  # a CUresult
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # a PCI vendor, and the start of a PCI class


@dataclass(frozen=True)
class Gpu:
    """`problem` says why it cannot be used, and what to do about that. If the driver does not
    start, nothing else is known."""

    name: str = "the NVIDIA GPU"
    free_bytes: int = 0
    total_bytes: int = 0
    capability: tuple[int, int] | None = None
    problem: str | None = None
    unified: bool = False  # its memory is the machine's RAM
    has_display: bool = False
    ordinal: int = 0  # among the visible GPUs


def find_gpus() -> list[Gpu]:
    """All that are visible, or the one problem that hides them."""
    if not (first := find_gpu()) or not first.capability:
        return [first] if first else []
    others = (find_gpu(ordinal=ordinal) for ordinal in count(1))
    return [first, *filter(None, takewhile(lambda gpu: gpu and gpu.capability, others))]


def find_gpu(root: Path = ROOT, ordinal: int = 0) -> Gpu | None:
    """One of the visible NVIDIA GPUs. It asks the driver itself, so it works without the extra."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpu(problem=gpu_problems.NO_DRIVER) if _has_nvidia_card(root) else None
    device = ctypes.c_int()
    if code := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), ordinal):
        if ordinal and code == _INVALID_DEVICE and not driver.cuInit(0):
            return None
        if code in gpu_problems.FOUND_NOTHING and not _has_nvidia_card(root):
            return None
        return Gpu(problem=gpu_problems.of_code(code))

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    name, bus = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    total, version = ctypes.c_size_t(), ctypes.c_int()
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetPCIBusId(bus, len(bus), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    capability = attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)
    gpu = Gpu(
        name.value.decode(),
        total_bytes=total.value,
        capability=capability,
        problem=gpu_problems.of_versions(capability, version.value),
        unified=bool(attribute(_INTEGRATED)),
        # Kernels get a time limit where they could freeze a screen.
        has_display=bool(attribute(_KERNEL_EXEC_TIMEOUT)),
        ordinal=ordinal,
    )
    if gpu.problem:
        return gpu
    if gpu.unified:  # NVML has no figures for these
        return replace(gpu, free_bytes=machine_memory(root).available)
    return _with_nvml(gpu, bus.value)


def process_gpu_bytes() -> int | None:
    """What the driver charges this process, context included; None where it does not say."""
    if importlib.util.find_spec("pynvml") is None:
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
        processes: list[Any] = [
            process
            for index in range(pynvml.nvmlDeviceGetCount())
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(
                pynvml.nvmlDeviceGetHandleByIndex(index)
            )
        ]
    except pynvml.NVMLError:
        return None
    own = [process.usedGpuMemory for process in processes if process.pid == os.getpid()]
    return sum(own) if own and None not in own else None


def _with_nvml(gpu: Gpu, bus: bytes) -> Gpu:
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByPciBusId(bus)
        gpu = replace(gpu, free_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).free)
    except pynvml.NVMLError as error:
        return replace(gpu, problem=gpu_problems.of_nvml(error))
    with suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetDisplayActive(handle):
            return replace(gpu, has_display=True)
    return gpu


def _has_nvidia_card(root: Path) -> bool:
    return any(
        read_text(device / "vendor") == _NVIDIA
        and read_text(device / "class").startswith(_DISPLAY_CONTROLLER)
        for device in root.glob("sys/bus/pci/devices/*")
    )
