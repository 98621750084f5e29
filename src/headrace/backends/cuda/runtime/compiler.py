"""Compiling kernels with NVRTC and Triton. Neither needs a GPU, a CUDA toolkit or a C compiler.

Run as a module, it compiles a pickled (target, kernels) from standard input.
"""

import importlib
import pickle
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from headrace.backends.cuda.ops.gemm.tiling import CONSUMERS, PROMPT_ITEM_TOKENS
from headrace.backends.cuda.runtime import turing
from headrace.backends.cuda.runtime.kernel import Binary, CudaKernel, Kernel, Target, TritonKernel
from headrace.backends.placement import PAGE_TOKENS
from headrace.checkpoint import codebooks
from headrace.checkpoint.quant_types import QuantType
from headrace.errors import DeviceError
from headrace.experts.heat import HALF_LIFE, TICKS_PER_TOKEN
from headrace.platform.extras import install
from headrace.platform.gpu_problems import toolkit_major

BACKEND = Path(__file__).parents[1]
# Headers are included by name alone, so no two may share one.
SOURCES = (*sorted(BACKEND.rglob("*.cuh")), BACKEND.parents[1] / "experts" / "mailbox.h")
CONSTANTS = f"""#pragma once
constexpr int PAGE_TOKENS = {PAGE_TOKENS}, HALF_LIFE_TOKENS = {HALF_LIFE};
constexpr int TICKS_PER_TOKEN = {TICKS_PER_TOKEN};
constexpr int PROMPT_ITEM_TOKENS = {PROMPT_ITEM_TOKENS}, CONSUMERS = {CONSUMERS};
"""
ENTRY = """
#include "{header}"
{declarations}
extern "C" __device__ int traits[] = {{{traits}}};
extern "C" __global__ void __launch_bounds__(Chosen::THREADS, Chosen::RESIDENT_BLOCKS)
{name}(const __grid_constant__ Chosen::Args args) {{ Chosen::run(args); }}
"""


def declarations(kernel: CudaKernel) -> str:
    """Names the kernel `Chosen`, and fails to compile unless the launch names its every field."""
    checks = (
        f'static_assert(offsetof(Chosen::Args, {name}) == {8 * i}, "{name} is out of place");'
        for i, name in enumerate(kernel.fields)
    )
    return f"""using Chosen = {kernel.struct};
static_assert(Chosen::SHARED_BYTES <= SHARED_LIMIT + 16, "too much shared memory for this device");
static_assert(sizeof(Chosen::Args) == {8 * len(kernel.fields)}, "an argument is missing");
{" ".join(checks)}"""


def traits(kernel: CudaKernel) -> str:
    """The numbers that `read_traits` takes."""
    codes = (f"TYPE_CODE<decltype(Chosen::Args{{}}.{name})>" for name in kernel.fields)
    return ", ".join(("Chosen::THREADS", "Chosen::SHARED_BYTES", *codes))


@cache
def codebook_header() -> str:
    levels = (codebooks.iq4_values().view(np.uint8) ^ 128).view(np.uint32)
    lines = [
        "#pragma once",
        '#include "intrinsics.cuh"',
        f"#define IQ4_WORDS {', '.join(f'{word}u' for word in levels)}",
    ]
    for quant_type in codebooks.GRID_TYPES:
        if quant_type is QuantType.IQ1_M:
            continue  # it shares the grid of IQ1_S
        grid = codebooks.grid(quant_type)
        words = (grid + np.int8(grid.min() < 0)).view(np.uint32)
        kind, entry = ("uint2", "{{{}u, {}u}}") if words.shape[1] == 2 else ("unsigned", "{}u")
        entries = ", ".join(entry.format(*row) for row in words)
        lines.append(f"__device__ const {kind} {quant_type.name}_GRID[] = {{{entries}}};")
    return "\n".join(lines) + "\n"


def headers() -> dict[str, str]:
    generated = {"codebooks.cuh": codebook_header(), "constants.cuh": CONSTANTS}
    return {path.name: path.read_text() for path in SOURCES} | generated


def compile_kernel(kernel: Kernel, target: Target) -> Binary:
    if isinstance(kernel, CudaKernel):
        return _compile_cuda(kernel, target)
    return _compile_triton(kernel, target)


def _require_nvrtc(target: Target) -> None:
    from cuda.bindings import nvrtc

    try:
        _, capabilities = nvrtc.nvrtcGetSupportedArchs()
    except RuntimeError:
        extra = "cuda" if toolkit_major() >= 13 else "cuda12"
        raise DeviceError(f"the library libnvrtc is missing; {install(extra)}") from None
    if target.capability not in capabilities:
        raise DeviceError(
            f"this version of NVRTC does not know sm_{target.capability}; "
            "upgrade the packages of the cuda extra"
        )


def _compile_cuda(kernel: CudaKernel, target: Target) -> Binary:
    from cuda.bindings import nvrtc

    _require_nvrtc(target)
    name = "run_" + kernel.struct.partition("<")[0]
    source = ENTRY.format(
        header=kernel.header, declarations=declarations(kernel), traits=traits(kernel), name=name
    )
    included = headers()
    _, program = nvrtc.nvrtcCreateProgram(
        source.encode(),
        b"entry.cu",
        len(included),
        [text.encode() for text in included.values()],
        [header.encode() for header in included],
    )
    options = [
        f"--gpu-architecture=sm_{target.capability}{'a' * target.has_warpgroups}".encode(),
        f"-DSHARED_LIMIT={target.shared_bytes - 16}".encode(),
        b"--std=c++20",
        b"--no-cache",  # we keep our own, and NVRTC's would start the driver
        b"--device-as-default-execution-space",
    ]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"cannot compile {kernel.struct}: {log.decode().strip(chr(0))}")
        image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, image)
        return Binary(bytes(image), name)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _compile_triton(kernel: TritonKernel, target: Target) -> Binary:
    """Takes fewer pipeline stages than asked for where shared memory is short."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    module = importlib.import_module(f"headrace.backends.cuda.ops.{kernel.module}")
    function = getattr(module, kernel.function)
    constants = dict(kernel.constants)
    kinds = [*kernel.argument_types, *["constexpr"] * len(constants)]
    if (names := [*kernel.fields, *constants]) != function.arg_names:
        raise DeviceError(f"{kernel.function} takes {function.arg_names}, not {names}")
    source = ASTSource(
        function,
        dict(zip(names, kinds, strict=True)),
        constants,
        {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds) if kind.startswith("*")},
    )
    is_turing = target.capability == turing.CAPABILITY
    for stages in range(1 if is_turing else kernel.stages, 0, -1):
        # Our own cache keeps the result, and Triton's folder may be read-only.
        with (
            tempfile.TemporaryDirectory() as folder,
            triton.knobs.cache.scope(),
            triton.knobs.nvidia.scope(),
        ):
            triton.knobs.cache.dir = folder
            if toolkit_major() < 13:  # for newer GPUs Triton would take the assembler of CUDA 13
                triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
            compiled = triton.compile(
                source,
                GPUTarget("cuda", turing.STAND_IN if is_turing else target.capability, 32),
                {"num_warps": kernel.warps, "num_stages": stages},
            )
            if compiled.metadata.shared <= target.shared_bytes:
                # Triton appends pointers to scratch memory, which these kernels do not use.
                ptx, image = compiled.asm["ptx"], compiled.asm["cubin"]
                declared = re.findall(r"\.param [^\n]*_param_\d+,?\n", ptx)
                return Binary(
                    turing.assemble(ptx, triton.knobs.nvidia.ptxas.path) if is_turing else image,
                    compiled.metadata.name,
                    32 * compiled.metadata.num_warps,
                    compiled.metadata.shared,
                    len(declared),
                )
    raise DeviceError(f"{kernel.function} needs more shared memory than this GPU has")


if __name__ == "__main__":
    wanted_target, wanted = pickle.load(sys.stdin.buffer)
    try:
        compiled_kernels = [compile_kernel(kernel, wanted_target) for kernel in wanted]
    except DeviceError as error:
        sys.exit(str(error))
    pickle.dump(compiled_kernels, sys.stdout.buffer)
