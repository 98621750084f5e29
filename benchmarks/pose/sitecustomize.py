"""With this folder on PYTHONPATH, a large GPU poses as the small card that POSE describes.

    POSE="sm=86 multiprocessors=24 link_gb_s=12 pinned_gib=8"

Kernels are tiled for that card and compiled to its PTX, which is then assembled for the real GPU.
They run in a green context of so many multiprocessors, with the card's shared memory on each. The
memory, its caches and the tensor cores' rates stay the real GPU's. Only `sm` is required. Nothing
in Headrace knows of this, so it also works on a checkout of an earlier version.
"""

import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

# For a block and for a multiprocessor, from NVIDIA's CUDA programming guide.
SHARED_KIB = {75: (64, 64), 86: (99, 100), 89: (99, 100)}
REAL_ARCHITECTURE = "POSE_REAL_ARCHITECTURE"  # tells the compilers' processes
# The classes that imitate a slow link, today and in 0.1.0.
LINK_OWNERS = {"offload.expert_slots": "ExpertSlots", "slot_cache": "SlotCache"}
SUCCESS, REFUSED = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY


class Pose(NamedTuple):
    sm: float
    multiprocessors: float = 24
    link_gb_s: float = 0
    pinned_gib: float = 0


def fail(message: str) -> None:
    """Python would only print an exception from here, and go on unposed."""
    print(f"cannot pose: {message}", file=sys.stderr, flush=True)
    os._exit(2)


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        fail(f"the driver answered {result[0].name}")
    return result[1]


def green_context(device: Any, multiprocessors: int) -> Any:
    kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(cu.cuDeviceGetDevResource(device, kind))
    part = checked(cu.cuDevSmResourceSplitByCount(1, whole, 0, multiprocessors))[0]
    if part.sm.smCount != multiprocessors:
        fail(f"this GPU can set {part.sm.smCount} multiprocessors apart, not {multiprocessors}")
    description = checked(cu.cuDevResourceGenerateDesc([part], 1))
    flags = cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    return checked(cu.cuCtxFromGreenCtx(checked(cu.cuGreenCtxCreate(description, device, flags))))


def pose_card(pose: Pose) -> None:
    retain, attribute = cu.cuDevicePrimaryCtxRetain, cu.cuDeviceGetAttribute
    configure, name_of = cu.cuFuncSetAttribute, cu.cuDeviceGetName
    sm, multiprocessors = int(pose.sm), int(pose.multiprocessors)
    block_kib, multiprocessor_kib = SHARED_KIB[sm]
    posed = {
        "COMPUTE_CAPABILITY_MAJOR": sm // 10,
        "COMPUTE_CAPABILITY_MINOR": sm % 10,
        "MULTIPROCESSOR_COUNT": multiprocessors,
        # The odd byte keeps these kernels apart from a real card's in the cache.
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": (block_kib << 10) + 1,
    }

    def real(name: str, device: int = 0) -> int:
        what = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return checked(attribute(what, device))

    @cache
    def context(device: int) -> Any:
        major, minor = (real(f"COMPUTE_CAPABILITY_{part}", device) for part in ("MAJOR", "MINOR"))
        os.environ[REAL_ARCHITECTURE] = f"sm_{major}{minor}"
        return green_context(device, multiprocessors)

    def posed_retain(device: Any) -> tuple[Any, ...]:
        checked(retain(device))
        if pose.link_gb_s:
            slow_link(pose.link_gb_s * 1e9)
        return SUCCESS, context(int(device))

    def posed_attribute(what: Any, device: Any) -> tuple[Any, ...]:
        name = what.name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        return (SUCCESS, posed[name]) if name in posed else attribute(what, device)

    def posed_configure(function: Any, what: Any, value: int) -> tuple[Any, ...]:
        if what.name.endswith("CARVEOUT"):  # a percentage, which the driver rounds up
            value = value * (multiprocessor_kib << 10)
            value //= real("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
        return configure(function, what, value)

    def posed_name(length: int, device: Any) -> tuple[Any, ...]:
        name = checked(name_of(length, device)).partition(b"\0")[0]
        return SUCCESS, name + f" posing as {os.environ['POSE']}".encode()

    cu.cuDevicePrimaryCtxRetain, cu.cuDeviceGetAttribute = posed_retain, posed_attribute
    cu.cuFuncSetAttribute, cu.cuDeviceGetName = posed_configure, posed_name


def slow_link(bytes_per_second: float) -> None:
    fixed = property(lambda self: bytes_per_second, lambda self, value: None)
    for module, name in LINK_OWNERS.items():
        if loaded := sys.modules.get(f"headrace.backends.cuda.{module}"):
            getattr(loaded, name).link_bytes_per_second = fixed


def limit_pinning(limit: float) -> None:
    register, unregister = cu.cuMemHostRegister, cu.cuMemHostUnregister
    allocate, free = cu.cuMemHostAlloc, cu.cuMemFreeHost
    pinned: dict[int, int] = {}

    def limited_register(address: int, nbytes: int, flags: int) -> tuple[Any, ...]:
        if sum(pinned.values()) + nbytes > limit:
            return (REFUSED,)
        if not (result := register(address, nbytes, flags))[0]:
            pinned[address] = nbytes
        return result

    def limited_allocate(nbytes: int, flags: int) -> tuple[Any, ...]:
        if sum(pinned.values()) + nbytes > limit:
            return REFUSED, None
        if not (result := allocate(nbytes, flags))[0]:
            pinned[result[1]] = nbytes
        return result

    def releasing(release: Any) -> Any:
        def released(address: int) -> tuple[Any, ...]:
            pinned.pop(address, None)
            return release(address)

        return released

    cu.cuMemHostRegister, cu.cuMemHostUnregister = limited_register, releasing(unregister)
    cu.cuMemHostAlloc, cu.cuMemFreeHost = limited_allocate, releasing(free)


def assemble_for_the_real_gpu(sm: int, real: str) -> None:
    import triton
    from cuda.bindings import nvrtc

    run, compile_program, images = subprocess.run, nvrtc.nvrtcCompileProgram, []

    def retargeted_run(command: Any, **options: Any) -> Any:
        swaps = {f"--gpu-name=sm_{sm}": f"--gpu-name={real}"}
        return run([swaps.get(word, word) for word in command], **options)

    def by_way_of_ptx(program: Any, count: int, options: list[bytes]) -> tuple[Any, ...]:
        options = [option.replace(b"=sm_", b"=compute_") for option in options]
        if (result := compile_program(program, count, options))[0]:
            return result
        ptx = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
        nvrtc.nvrtcGetPTX(program, ptx)
        # Triton's assembler may be older than NVRTC, and refuses a later version by its number.
        body = ptx.rstrip(b"\0").partition(b"\n.target")[2]
        with tempfile.TemporaryDirectory() as folder:
            source, image = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            source.write_bytes(b".version 8.7\n.target" + body)
            ptxas = triton.knobs.nvidia.ptxas.path
            run([ptxas, f"--gpu-name={real}", source, "-o", image], check=True)
            images.append(image.read_bytes())
        return result

    def copy_image(program: Any, target: bytearray) -> None:
        target[:] = images.pop()

    subprocess.run, nvrtc.nvrtcCompileProgram = retargeted_run, by_way_of_ptx
    nvrtc.nvrtcGetCUBINSize = lambda program: (0, len(images[-1]))
    nvrtc.nvrtcGetCUBIN = copy_image


def main() -> None:
    try:
        settings = (setting.split("=") for setting in os.environ.get("POSE", "").split())
        pose = Pose(**{name: float(value) for name, value in settings})
    except (TypeError, ValueError):
        return fail(f"POSE must be NAME=NUMBER for sm and any of {', '.join(Pose._fields[1:])}")
    if pose.sm not in SHARED_KIB:
        return fail(f"sm must be one of {', '.join(map(str, SHARED_KIB))}")
    if sys.orig_argv[-1].endswith(".compiler") and REAL_ARCHITECTURE in os.environ:
        return assemble_for_the_real_gpu(int(pose.sm), os.environ[REAL_ARCHITECTURE])
    pose_card(pose)
    if pose.pinned_gib:
        limit_pinning(pose.pinned_gib * (1 << 30))


main()
