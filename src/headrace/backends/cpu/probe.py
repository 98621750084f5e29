"""Timing the CPU's matrix kernels on made-up weights."""

import time
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.placement import Capacity, Placement
from headrace.backends.protocol import Span
from headrace.checkpoint.quant_types import GROUPED_TYPES, TRANSPOSED_TYPES, QuantType
from headrace.checkpoint.tensor import Extent, Scales, Tensor, ZeroPoints
from headrace.layers.ops import Embedding, Linear
from headrace.layers.trace import Stage, Trace

COLUMNS = 2048
PREFILL_TOKENS = 128
PREFILL_OUTPUTS_PER_THREAD = 1024


class Rate(NamedTuple):
    """Per second."""

    nbytes: float
    multiply_adds: float


def decode_rate(quant_type: QuantType, nbytes: int, threads: int, repeats: int = 5) -> Rate:
    """Of one token by a matrix of about so many bytes."""
    outputs = max(1, nbytes // quant_type.nbytes(COLUMNS) // 128) * 128
    return _rate(_matrix(quant_type, outputs), 1, threads, repeats)


def prefill_rate(quant_type: QuantType, threads: int, repeats: int = 3) -> Rate:
    matrix = _matrix(quant_type, PREFILL_OUTPUTS_PER_THREAD * threads)
    return _rate(matrix, PREFILL_TOKENS, threads, repeats)


def _rate(matrix: Tensor, tokens: int, threads: int, repeats: int) -> Rate:
    inputs = np.random.default_rng(0).standard_normal((tokens, COLUMNS), np.float32)
    x, times = Embedding(matrix)(), []
    trace, capacity = Trace.between(x, Linear(matrix)(x)), Capacity(tokens, 0, 0, 1, tokens, 1, 1)
    with closing(CpuBackend(Placement(Stage(step=trace), capacity), None, threads)) as backend:
        for _ in range(repeats + 1):
            started = time.perf_counter()
            backend.forward(trace, [Span(0, tokens, (), 0)], {x: inputs})
            times.append(time.perf_counter() - started)
    seconds = median(times[1:])
    return Rate(matrix.nbytes / seconds, matrix.shape[0] * COLUMNS * tokens / seconds)


def _matrix(quant_type: QuantType, outputs: int) -> Tensor:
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
    data = _noise(quant_type.nbytes(weights))
    return Tensor(quant_type.name, (outputs, COLUMNS), quant_type, data, scales, zeros=zeros)


def _noise(nbytes: int) -> Extent:
    # In this range every way of reading the bytes as a float gives an ordinary number.
    pattern = np.random.default_rng(0).integers(0x30, 0x50, 1 << 16, np.uint8)
    return Extent(Path(), 0, nbytes, lambda: np.resize(pattern, nbytes))
