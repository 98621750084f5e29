"""Timing the CPU's matrix kernels on made-up weights."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.placement import Capacity, Placement
from headrace.backends.protocol import Span
from headrace.checkpoint.codebooks import GRID_TYPES
from headrace.checkpoint.quant_types import GROUPED_TYPES, TRANSPOSED_TYPES, QuantType
from headrace.checkpoint.tensor import Extent, Scales, Tensor, ZeroPoints
from headrace.layers.ops import Embedding, Linear
from headrace.layers.trace import Stage, Trace

COLUMNS = 2048
PREFILL_TOKENS = 128
PREFILL_OUTPUTS_PER_THREAD = 1024
# Long enough for new threads to have found cores of their own.
SECONDS, LEAST_REPEATS = 0.1, 3


class Rate(NamedTuple):
    """Per second."""

    nbytes: float
    multiply_adds: float


def decode_rate(quant_type: QuantType, nbytes: int, threads: int) -> Rate:
    """Of one token by a matrix of about so many bytes."""
    outputs = max(1, nbytes // quant_type.nbytes(COLUMNS) // 128) * 128
    return _rate(random_matrix(quant_type, outputs), 1, threads)


def prefill_rate(quant_type: QuantType, threads: int) -> Rate:
    matrix = random_matrix(quant_type, PREFILL_OUTPUTS_PER_THREAD * threads)
    return _rate(matrix, PREFILL_TOKENS, threads)


@contextmanager
def product(matrix: Tensor, tokens: int, threads: int) -> Iterator[Callable[[], object]]:
    """Yields a function that multiplies so many tokens by the matrix."""
    inputs = np.random.default_rng(0).standard_normal((tokens, COLUMNS), np.float32)
    x = Embedding(matrix)()
    trace, capacity = Trace.between(x, Linear(matrix)(x)), Capacity(tokens, 0, 0, 1, tokens, 1, 1)
    with closing(CpuBackend(Placement(Stage(step=trace), capacity), None, threads)) as backend:
        yield lambda: backend.forward(trace, [Span(0, tokens, (), 0)], {x: inputs})


def _rate(matrix: Tensor, tokens: int, threads: int) -> Rate:
    times: list[float] = []
    with product(matrix, tokens, threads) as multiply:
        while len(times) <= LEAST_REPEATS or sum(times[1:]) < SECONDS:
            started = time.perf_counter()
            multiply()
            times.append(time.perf_counter() - started)
    seconds = median(times[1:])
    return Rate(matrix.nbytes / seconds, matrix.shape[0] * COLUMNS * tokens / seconds)


def random_matrix(quant_type: QuantType, outputs: int) -> Tensor:
    weights, scales, zeros = outputs * COLUMNS, None, None
    if quant_type is QuantType.NVFP4:
        scales = Scales(_noise(weights // 16), QuantType.FP8, 1, 16)
    elif quant_type is QuantType.FP8:
        scales = Scales(_noise(2 * weights // 128**2), QuantType.BF16, 128, 128)
    elif quant_type is QuantType.FP4:
        scales = Scales(_noise(weights // 32), QuantType.E8M0, 1, 32)
    elif quant_type in GROUPED_TYPES:
        scales = Scales(_noise(2 * weights // 128), QuantType.F16, 1, 128)
        if quant_type in TRANSPOSED_TYPES:
            zeros = ZeroPoints(_noise(quant_type.nbytes(weights // 128)))
    nbytes = quant_type.nbytes(weights)
    data = _noise(nbytes, 0, 0x100) if quant_type in GRID_TYPES else _noise(nbytes)
    return Tensor(quant_type.name, (outputs, COLUMNS), quant_type, data, scales, zeros=zeros)


def _noise(nbytes: int, low: int = 0x30, high: int = 0x50) -> Extent:
    """By default, every way of reading the bytes as a float gives an ordinary number."""
    pattern = np.random.default_rng(0).integers(low, high, 1 << 16, np.uint8)
    return Extent(Path(), 0, nbytes, lambda: np.resize(pattern, nbytes))
