#!/usr/bin/env python3
"""Time the CPU's matrix kernels, one row for each encoding, on random bytes.

Decode multiplies one token by a matrix too large for any cache; prefill multiplies 128 tokens.
Each figure is the median of its repeats. HEADRACE_KERNELS chooses the variant.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from headrace.backends.cpu import kernel_variant
from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.placement import Capacity, Placement
from headrace.backends.protocol import Span
from headrace.checkpoint.quant_types import GROUPED_TYPES, TRANSPOSED_TYPES, WEIGHT_TYPES, QuantType
from headrace.checkpoint.tensor import Extent, Scales, Tensor, ZeroPoints
from headrace.layers.ops import Embedding, Linear
from headrace.layers.trace import Stage, Trace
from headrace.platform.processors import processor_name

COLUMNS = 2048
PREFILL_TOKENS = 128
PREFILL_OUTPUTS_PER_THREAD = 2048


def matrix(path: Path, quant_type: QuantType, outputs: int) -> Tensor:
    scales = zeros = None
    if quant_type is QuantType.NVFP4:
        scales = Scales(Extent(path, 0, outputs * COLUMNS // 16), QuantType.FP8, 1, 16)
    elif quant_type is QuantType.FP8:
        tiles = outputs // 128 * COLUMNS // 128
        scales = Scales(Extent(path, 0, 2 * tiles), QuantType.BF16, 128, 128)
    elif quant_type is QuantType.FP4:
        scales = Scales(Extent(path, 0, outputs * COLUMNS // 32), QuantType.E8M0, 1, 32)
    elif quant_type in GROUPED_TYPES:
        groups = outputs * COLUMNS // 128
        scales = Scales(Extent(path, 0, 2 * groups), QuantType.F16, 1, 128)
        if quant_type in TRANSPOSED_TYPES:
            zeros = ZeroPoints(Extent(path, 0, quant_type.nbytes(groups)))
    data = Extent(path, 0, quant_type.nbytes(outputs * COLUMNS))
    return Tensor(quant_type.name, (outputs, COLUMNS), quant_type, data, scales, zeros=zeros)


def seconds(tensor: Tensor, tokens: int, threads: int, repeats: int) -> float:
    inputs = np.random.default_rng(0).standard_normal((tokens, COLUMNS), np.float32)
    times = []
    x = Embedding(tensor)()
    trace, capacity = Trace.between(x, Linear(tensor)(x)), Capacity(tokens, 0, 0, 1, tokens, 1, 1)
    with closing(CpuBackend(Placement(Stage(step=trace), capacity), None, threads)) as backend:
        for _ in range(repeats + 1):
            started = time.perf_counter()
            backend.forward(trace, [Span(0, tokens, (), 0)], {x: inputs})
            times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encodings", nargs="*", type=QuantType.__getitem__, help="default: all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--megabytes", type=int, default=128, help="size of the decode matrix")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()

    print(f"{processor_name()}, {kernel_variant()} kernels, {args.threads} threads\n")
    print("| Encoding | Decode, GB/s | Decode, G weights/s | Prefill, G multiply-adds/s |")
    print("|---|---:|---:|---:|")
    with tempfile.NamedTemporaryFile() as file:
        # In this range every way of reading the bytes as a float gives an ordinary number.
        noise = np.random.default_rng(0).integers(0x30, 0x50, 1 << 20, np.uint8)
        for _ in range(args.megabytes):
            file.write(noise.data)
        file.flush()
        for quant_type in args.encodings or WEIGHT_TYPES:
            outputs = (args.megabytes << 20) // quant_type.nbytes(COLUMNS) // 128 * 128
            large = matrix(Path(file.name), quant_type, outputs)
            outputs = min(outputs, PREFILL_OUTPUTS_PER_THREAD * args.threads)
            small = matrix(Path(file.name), quant_type, outputs)
            decode = seconds(large, 1, args.threads, args.repeats) * 1e9
            prefill = seconds(small, PREFILL_TOKENS, args.threads, args.repeats) * 1e9
            print(
                f"| {quant_type.name} | {large.nbytes / decode:.1f} "
                f"| {large.shape[0] * COLUMNS / decode:.1f} "
                f"| {outputs * COLUMNS * PREFILL_TOKENS / prefill:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
