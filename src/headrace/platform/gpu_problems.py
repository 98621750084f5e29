"""Why a GPU cannot be used, each with its remedy. The causes are from NVIDIA's cuda.h."""

import importlib.util
import os
from importlib import metadata

from headrace.platform.extras import install

LEAST_CAPABILITY = (7, 5)
NO_DRIVER = (
    "its driver's library libcuda.so.1 is missing; install NVIDIA's driver, or start the "
    "container with --gpus all"
)
_STUB_LIBRARY, _NO_DEVICE = 34, 100
FOUND_NOTHING = _STUB_LIBRARY, _NO_DEVICE  # what a machine without a card may answer

_CAUSES = {
    2: "it ran out of memory; close other programs or lower --vram",
    _STUB_LIBRARY: "libcuda.so.1 is the CUDA toolkit's stub; take the stubs folder out of "
    "LD_LIBRARY_PATH",
    36: "the driver is too old; update it",
    46: "another process has it to itself, or its compute mode forbids use; see nvidia-smi",
    _NO_DEVICE: "the driver finds no device; see whether nvidia-smi does",
    101: "CUDA_VISIBLE_DEVICES names no valid device; correct it",
    102: "this virtual GPU has no licence; ask its administrator",
    209: "the driver cannot run the compiled kernels; update it",
    214: "its memory has a fault that ECC cannot correct; see nvidia-smi -q",
    702: "the display's time limit stopped a kernel; start Headrace again, and check the disk "
    "that holds the model",
    802: "the system is not ready; start the driver's daemons, such as nvidia-fabricmanager",
    803: "the driver's library and its kernel module differ in version, as after an update; reboot",
    804: "it does not support CUDA's forward compatibility libraries; remove cuda-compat, or "
    "update the driver",
    999: "the driver failed without a reason, as it may after a suspend; reload the nvidia_uvm "
    "module, or reboot",
}


def of_code(code: int) -> str:
    """For a `CUresult`."""
    cause = _CAUSES.get(code, "the driver failed; run `headrace doctor`, and see nvidia-smi")
    if code == _NO_DEVICE and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        cause = f"CUDA_VISIBLE_DEVICES is {visible!r}, which hides it; unset that"
    return f"{cause} (CUDA error {code})"


def of_nvml(error: Exception) -> str:
    return (
        f"its free memory cannot be read from libnvidia-ml.so.1 ({error}); install the driver's "
        "utilities, so that nvidia-smi works"
    )


def of_versions(capability: tuple[int, int], driver_version: int) -> str | None:
    """`driver_version` is as the driver gives it: 12030 for CUDA 12.3."""
    if capability < LEAST_CAPABILITY:
        return "it is older than Turing (sm_75), the oldest that Headrace supports"
    # From sm_90 on a graph's kernels overlap, which came with CUDA 12.3.
    least, cuda, release = (12030, "12.3", 545) if capability >= (9, 0) else (12000, "12", 525)
    if driver_version < least:
        return f"its driver is older than CUDA {cuda}; install NVIDIA driver {release} or later"
    extra = "cuda" if driver_version >= 13000 else "cuda12"
    for package in ("cuda", "cuda.bindings", "triton", "pynvml"):
        if importlib.util.find_spec(package) is None:
            return f"the package {package} is missing; {install(extra)}"
    if (toolkit := toolkit_major()) > driver_version // 1000:
        return (
            f"its driver is older than the packages, which are for CUDA {toolkit}; "
            f"update the driver, or {install(extra)}"
        )
    return None


def toolkit_major() -> int:
    """Of the installed extra. A driver runs what any toolkit up to its own major has compiled."""
    return int(metadata.version("cuda-bindings").partition(".")[0])
