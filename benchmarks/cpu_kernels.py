#!/usr/bin/env python3
"""Time the CPU's matrix kernels, one row for each encoding, on random bytes.

Decode multiplies one token by a matrix too large for any cache; prefill multiplies 128 tokens.
Each figure is the median of its repeats. HEADRACE_KERNELS chooses the variant.
"""

import argparse

from headrace.backends.cpu import kernel_variant
from headrace.backends.cpu.probe import decode_rate, prefill_rate
from headrace.checkpoint.quant_types import WEIGHT_TYPES, QuantType
from headrace.platform.processors import processor_name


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
    for quant_type in args.encodings or WEIGHT_TYPES:
        decode = decode_rate(quant_type, args.megabytes << 20, args.threads, args.repeats)
        prefill = prefill_rate(quant_type, args.threads, args.repeats)
        figures = (f"{rate / 1e9:.1f}" for rate in (*decode, prefill.multiply_adds))
        print(f"| {quant_type.name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
