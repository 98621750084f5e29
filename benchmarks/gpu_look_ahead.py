#!/usr/bin/env python3
"""Decode speed with and without staging the next layer's likely experts on the GPU.

    python benchmarks/gpu_look_ahead.py yardstick.gguf --options="--vram 8GiB"

Both arms decode the same ids from an empty cache, in turn, and the CPU takes no share. The guesses
are made in both, so the difference is what staging them gains.
"""

import argparse
from dataclasses import replace
from statistics import median

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import Engine, load
from headrace.measure.bench import bench
from headrace.measure.tables import table
from headrace.measure.traffic import GB
from headrace.measure.workload import Workload

WORKLOAD = Workload(1024, 256)


def run(engine: Engine, prefetches: bool) -> tuple[float, float, float]:
    """Tokens per second, and for each token the bytes that crossed the link and were foreseen."""
    gpu = engine.runner.gpu
    gpu.prefetches = prefetches
    gpu.slots.empty()
    before = gpu.slots.foreseen_bytes()
    result = bench(engine, WORKLOAD, 1)
    (speed,) = result.decode_tok_s
    foreseen = (gpu.slots.foreseen_bytes() - before) / WORKLOAD.decode
    return speed, result.achieved_gb_s["link"] * GB / speed, foreseen


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--options", default="--vram 8GiB", help="engine options, as one string")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engine_args = replace(parse_engine_options(args.options), device="cuda", cpu_share=0.0)
    with load(open_checkpoint(args.model), engine_args, tell) as engine:
        if not (engine.runner.gpu.slots and engine.runner.gpu.slots.prefetcher):
            raise SystemExit("Look-ahead needs experts that fit the RAM but not the GPU.")
        bench(engine, WORKLOAD, 1)
        runs = [run(engine, False) + run(engine, True) for _ in range(args.rounds)]
    off, missed, _, on, moved, foreseen = map(median, zip(*runs, strict=True))
    header = ["Off, tok/s", "On, tok/s", "Of the missing bytes, foreseen", "More bytes moved"]
    cells = f"{off:.0f}", f"{on:.0f}", f"{foreseen / missed:.0%}", f"{moved / missed - 1:.0%}"
    print(table(header, [cells]))


if __name__ == "__main__":
    main()
