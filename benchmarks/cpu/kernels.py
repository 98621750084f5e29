"""Time the CPU's matrix kernels beside llama.cpp's, for each encoding, on the same random bytes.

One token meets a matrix too large for any cache, and more tokens meet fewer of its rows. The two
take turns, each rounds its own inputs, and each figure is the best of its repeats. llama.cpp
repacks the weights wherever it would in a model. One thread is timed by the processor time that it
gets, and more by the clock.
"""

import argparse
import ctypes
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from headrace.backends.cpu import VARIANT_SETTING, kernel_variant
from headrace.backends.cpu.probe import COLUMNS, product, random_matrix
from headrace.checkpoint.quant_types import WEIGHT_TYPES, QuantType
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_bytes
from headrace.measure.tables import figure, table
from headrace.platform.processors import processor_name

MOST_PRODUCTS_PER_THREAD = 1 << 29


class ContextSettings(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


class Ggml:
    """llama.cpp's tensor library, from the path of a shared libggml-cpu."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._backend = self._call("backend_cpu_init")
        self._device = self._call("backend_get_device", self._backend)
        registry = self._call("backend_dev_backend_reg", self._device)
        name = b"ggml_backend_dev_get_extra_bufts"
        address = self._call("backend_reg_get_proc_address", registry, name)
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)(self._device)
        self._plain = self._call("backend_cpu_buffer_type")
        self._repacking = [*map(c_void_p, itertools.takewhile(bool, listed))]

    def has(self, quant_type: QuantType) -> bool:
        return quant_type.code < 1000 and quant_type is not QuantType.IQ1_XXXS

    @contextmanager
    def product(self, matrix: Tensor, tokens: int, threads: int) -> Iterator[Callable[[], object]]:
        self._call("backend_cpu_set_n_threads", self._backend, threads)
        for buffer_type in *self._repacking, self._plain:
            with ExitStack() as stack:
                stored, passing = self._context(stack), self._context(stack)
                weights = self._tensor(stored, matrix.quant_type, matrix.shape[0])
                inputs = self._tensor(passing, QuantType.F32, tokens)
                result = self._call("mul_mat", passing, weights, inputs)
                self._allocate(stack, stored, buffer_type)
                if not self._call("backend_dev_supports_op", self._device, result, returns=c_bool):
                    continue
                self._allocate(stack, passing, self._plain)
                self._fill(weights, read_bytes(matrix.data))
                self._fill(inputs, np.random.default_rng(0).standard_normal((tokens, COLUMNS), "f"))
                graph = self._call("new_graph", passing)
                self._call("build_forward_expand", graph, result)
                yield lambda graph=graph: self._compute(graph)
                return

    def _call(self, name: str, *arguments: object, returns: Any = c_void_p) -> Any:
        function = self._library[f"ggml_{name}"]
        function.restype = returns
        result = function(*arguments)
        return c_void_p(result) if returns is c_void_p else result

    def _context(self, stack: ExitStack) -> c_void_p:
        context = self._call("init", ContextSettings(1 << 20, None, True))
        stack.callback(self._call, "free", context)
        return context

    def _tensor(self, context: c_void_p, quant_type: QuantType, rows: int) -> c_void_p:
        shape = c_int64(COLUMNS), c_int64(rows)
        return self._call("new_tensor_2d", context, quant_type.code, *shape)

    def _allocate(self, stack: ExitStack, context: c_void_p, buffer_type: c_void_p) -> None:
        buffer = self._call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        stack.callback(self._call, "backend_buffer_free", buffer)

    def _fill(self, tensor: c_void_p, array: np.ndarray) -> None:
        source = array.ctypes.data_as(c_char_p)
        self._call("backend_tensor_set", tensor, source, c_size_t(0), c_size_t(array.nbytes))

    def _compute(self, graph: c_void_p) -> None:
        if self._call("backend_graph_compute", self._backend, graph, returns=c_int):
            raise SystemExit("llama.cpp failed to multiply.")


def best_seconds(
    matrix: Tensor, tokens: int, peer: Ggml | None, threads: int, repeats: int
) -> list[float]:
    """Ours, then the peer's if it has the encoding."""
    clock = time.thread_time if threads == 1 else time.perf_counter
    makers = [product, peer.product] if peer and peer.has(matrix.quant_type) else [product]
    with ExitStack() as stack:
        sides = [stack.enter_context(make(matrix, tokens, threads)) for make in makers]
        best = [float("inf")] * len(sides)
        for _, (side, multiply) in itertools.product(range(repeats), enumerate(sides)):
            started = clock()
            multiply()
            best[side] = min(best[side], clock() - started)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encodings", nargs="*", type=QuantType.__getitem__, help="default: all")
    parser.add_argument("--variants", nargs="+", default=[kernel_variant()], metavar="NAME")
    parser.add_argument("--llama", type=Path, nargs="+", help="a libggml-cpu.so for each variant")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--megabytes", type=int, default=128, help="size of the largest matrix")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    if args.llama and len(args.llama) != len(args.variants):
        parser.error("--llama takes one library for each of --variants")
    peers = dict(zip(args.variants, map(Ggml, args.llama or ()), strict=False))
    columns = list(itertools.product(args.variants, args.tokens))

    rows, behind = [], []
    for quant_type in args.encodings or WEIGHT_TYPES:
        row = [quant_type.name]
        for variant, tokens in columns:
            os.environ[VARIANT_SETTING], peer = variant, peers.get(variant)
            outputs = min(
                (args.megabytes << 20) // quant_type.nbytes(COLUMNS),
                MOST_PRODUCTS_PER_THREAD * args.threads // (tokens * COLUMNS),
            )
            matrix = random_matrix(quant_type, max(1, outputs // 128) * 128)
            ours, *theirs = best_seconds(matrix, tokens, peer, args.threads, args.repeats)
            work = matrix.nbytes if tokens == 1 else matrix.shape[0] * COLUMNS * tokens
            ratios = "".join(f" ({each / ours:.2f}x)" for each in theirs)
            row.append(figure(work / ours / 1e9) + ratios)
            if any(each < ours for each in theirs):
                behind.append(f"{quant_type.name} in {variant} at {tokens}")
        rows.append(row)

    print(f"{processor_name()}, --threads {args.threads}\n")
    units = {n: "decode, GB/s" if n == 1 else f"{n} tokens, G/s" for n in args.tokens}
    print(table(["Encoding", *(f"`{variant}` {units[n]}" for variant, n in columns)], rows))
    if behind:
        raise SystemExit(f"Behind llama.cpp: {', '.join(behind)}.")


if __name__ == "__main__":
    main()
