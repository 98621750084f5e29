"""The CUDA backend's device, on the CPU: CUDA kernels as fibers, Triton's in its interpreter.

It runs the kernels' own source, so it checks their indexing, barriers and copies. It cannot show
races between kernels or streams, which only a GPU does.
"""

import ctypes
import hashlib
import importlib
import os
import platform
import subprocess
import tempfile
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

from headrace.backends.cuda.runtime import compiler
from headrace.backends.cuda.runtime.kernel import CudaKernel, Target, read_traits

# Read when Triton is first imported, which transformers may do.
os.environ["TRITON_INTERPRET"] = "1"

HERE = Path(__file__).parent
TARGET = Target(capability=86, shared_bytes=99 << 10, multiprocessors=2)
# The most shared memory for a block is from NVIDIA's CUDA programming guide.
TARGETS = {
    75: Target(75, 64 << 10, 40),
    80: Target(80, 163 << 10, 108),
    86: Target(86, 99 << 10, 28),
    89: Target(89, 99 << 10, 128),
    90: Target(90, 227 << 10, 132),
    120: Target(120, 99 << 10, 170),
}
FLAGS = ["-std=c++20", "-shared", "-fPIC", "-w", "-fno-strict-aliasing"]
FLAGS += ["-mf16c"] if platform.machine() == "x86_64" else []
WRAPPER = """
namespace k{index} {{
{declarations}
extern "C" {{
void run_{index}(const void* args) {{ Chosen::run(*(const Chosen::Args*)args); }}
int traits_{index}[] = {{{traits}}};
}}
}}
"""


@cache
def _build_folder():
    """Named for the sources in it, so that what was built before is reused."""
    sources = compiler.headers() | {path.name: path.read_text() for path in HERE.glob("[fi]*.*")}
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir()) / f"headrace-emulation-{os.getuid()}" / digest
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        if not (folder / name).exists():
            (folder / f"{name}.{os.getpid()}").write_text(text)
            (folder / f"{name}.{os.getpid()}").replace(folder / name)
    return folder


def _build(source, *flags):
    folder = _build_folder()
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["c++", *FLAGS, *flags, f"-I{folder}", "-o", partial, "-xc++", "-"]
        subprocess.run(command, input=source.encode(), check=True)
        partial.replace(library)
    return str(library)


@cache
def _runtime():
    runtime = ctypes.CDLL(_build('#include "fibers.cpp"', "-O2"), ctypes.RTLD_GLOBAL)
    runtime.run_grid.restype = ctypes.c_char_p
    return runtime


def _compile(kernels, shared_limit):
    """A misaligned access stops the tests here, as it would stop a GPU."""
    _runtime()
    source = "#include <cstddef>\n"
    source += "".join(f'#include "{header}"\n' for header in sorted({k.header for k in kernels}))
    for i, kernel in enumerate(kernels):
        parts = {"declarations": compiler.declarations(kernel), "traits": compiler.traits(kernel)}
        source += WRAPPER.format(index=i, **parts)
    checks = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
    source += f"// {shared_limit}"
    library = ctypes.CDLL(_build(source, "-O0", f"-DSHARED_LIMIT={shared_limit - 16}", *checks))
    compiled = {}
    for i, kernel in enumerate(kernels):
        traits = (ctypes.c_int * (2 + len(kernel.fields))).in_dll(library, f"traits_{i}")
        compiled[kernel] = library[f"run_{i}"], *read_traits(traits)
    return compiled


def shared_bytes(kernels, target):
    """What each CUDA kernel takes on that GPU. Their code is not compiled, so this is quick."""
    source = "#include <cstddef>\n"
    source += "".join(f'#include "{header}"\n' for header in sorted({k.header for k in kernels}))
    sizes = ", ".join(f"{kernel.struct}::SHARED_BYTES" for kernel in kernels)
    source += f'extern "C" {{ int sizes[] = {{{sizes}}}; }} // {target}'
    _runtime()
    library = ctypes.CDLL(_build(source, f"-DSHARED_LIMIT={target.shared_bytes - 16}"))
    return list((ctypes.c_int * len(kernels)).in_dll(library, "sizes"))


def _view(address, nbytes):
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)


def _interpret(kernel, grid, arguments):
    import torch

    module = importlib.import_module(f"headrace.backends.cuda.ops.{kernel.module}")
    types = {"*fp16": torch.half, "*fp32": torch.float, "*i32": torch.int, "*i8": torch.int8}
    values = [
        # The interpreter takes only a tensor's address and type.
        torch.from_numpy(_view(value, 4)).view(types[kind]) if kind in types else value
        for kind, value in zip(kernel.argument_types, map(int, arguments), strict=True)
    ]
    with np.errstate(all="ignore"):
        getattr(module, kernel.function)[grid](
            **dict(zip(kernel.fields, values, strict=True)), **dict(kernel.constants)
        )


class EmulatedDevice:
    """Has the methods of driver.Device. Work is done at once, and new memory is full of NaN."""

    name = "emulated"
    target = TARGET
    main = None
    _compiled = defaultdict(dict)  # noqa: RUF012 (shared, to spare the compiler)

    def __init__(self, ordinal=0):
        self._memory = []
        self._recording = None

    @property
    def compiled(self):
        return self._compiled[self.target.shared_bytes]

    def close(self):
        self._memory.clear()

    def allocate(self, nbytes, fill=0xFF):
        array = np.full(nbytes + 256, fill, np.uint8)
        self._memory.append(array)
        return array.ctypes.data + -array.ctypes.data % 256

    def allocate_pinned(self, nbytes):
        return _view(self.allocate(nbytes, 0), nbytes)

    def pin(self, address, nbytes, *, read_only):
        return address

    def upload(self, address, array, stream=None):
        array = np.ascontiguousarray(array)
        self._do(lambda: ctypes.memmove(address, array.ctypes.data, array.nbytes))

    def download(self, address, nbytes, stream=None):
        return _view(address, nbytes).copy()

    def copy(self, target, source, nbytes):
        self._do(lambda: ctypes.memmove(target, source, nbytes))

    def zero(self, address, nbytes):
        self._do(lambda: ctypes.memset(address, 0, nbytes))

    def new_event(self, *, timed=False):
        return [0.0]

    def record(self, event, stream=None):
        self._do(lambda: event.__setitem__(0, time.perf_counter()))

    def seconds_between(self, first, second):
        return second[0] - first[0]

    def load(self, kernels, report):
        new = {k for k in kernels if isinstance(k, CudaKernel) and k not in self.compiled}
        if new:
            self.compiled.update(_compile(sorted(new), self.target.shared_bytes))

    def launch(self, kernel, grid, arguments, stream=None, *, overlap=False):
        def run():
            function, threads, shared_bytes, layout = self.compiled[kernel]
            sizes = (ctypes.c_uint * 3)(*grid)
            fault = _runtime().run_grid(
                function, layout.pack(*arguments), sizes, threads, shared_bytes
            )
            assert not fault, (fault, kernel)

        self._do(
            run if isinstance(kernel, CudaKernel) else lambda: _interpret(kernel, grid, arguments)
        )

    def capture(self, work):
        graph = self._recording = []
        try:
            work()
        finally:
            self._recording = None
        return graph

    def instantiate(self, graph):
        return list(graph)

    def retarget(self, executable, graph):
        if len(executable) != len(graph):
            return "CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED"
        executable[:] = graph
        return None

    def replay(self, executable):
        for action in executable:
            action()

    def _do(self, action):
        if self._recording is None:
            action()
        else:
            self._recording.append(action)

    def _nothing_to_do(self, *arguments, **options):
        return None

    bind = unpin = new_stream = synchronize = synchronize_all = follow = await_event = (
        _nothing_to_do
    )
