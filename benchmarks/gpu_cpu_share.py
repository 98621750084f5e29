#!/usr/bin/env python3
"""Decode speed at the calibrated CPU share and at fixed ones, on the real link and a slowed one.

    python benchmarks/gpu_cpu_share.py yardstick.gguf --options="--vram 8GiB --threads 8"

Every share decodes the same ids, starting from an empty cache. The shares take turns, and a figure
is the median of its rounds. The link is slowed by making a step's reads from the host queue for as
long as their bytes would take.
"""

import argparse
from dataclasses import replace
from statistics import median

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import Engine, load
from headrace.measure.bench import bench
from headrace.measure.tables import table
from headrace.measure.workload import Workload

SHARES = (0.0, 0.25, 0.5, 0.75, 0.9, 0.95, 1.0)


def row(engine: Engine, workload: Workload, link_gb_s: float | None, rounds: int) -> list[str]:
    gpu = engine.runner.gpu
    gpu.slots.link_bytes_per_second = link_gb_s and link_gb_s * 1e9
    gpu.calibrate()
    chosen = gpu.cpu_share
    runs: dict[float, list[float]] = {share: [] for share in (chosen, *SHARES)}
    for share in [*runs] * rounds:
        gpu.cpu_share = share
        gpu.slots.empty()
        runs[share] += bench(engine, workload, 1).decode_tok_s
    speeds = {share: median(speeds) for share, speeds in runs.items()}
    best = max(speeds[share] for share in SHARES)
    return [
        f"{link_gb_s:g} GB/s" if link_gb_s else "full speed",
        *(f"{speeds[share]:.0f}" for share in SHARES),
        f"{speeds[chosen]:.0f} at {chosen:g}",
        f"{speeds[chosen] / best:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--options", default="--vram 8GiB", help="engine options, as one string")
    parser.add_argument("--slow-link", type=float, default=6, help="in GB/s")
    parser.add_argument("--decode", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engine_args = replace(parse_engine_options(args.options), device="cuda")
    workload = Workload(1024, args.decode)
    with load(open_checkpoint(args.model), engine_args, tell) as engine:
        if not (engine.runner.gpu.slots and engine.runner.gpu.slots.host):
            raise SystemExit("Every expert fits the GPU, so none is missed; lower --vram.")
        bench(engine, workload, 1)
        rows = [row(engine, workload, rate, args.rounds) for rate in (None, args.slow_link)]
    print(table(["Link", *map(str, SHARES), "Calibrated", "Of the best"], rows))


if __name__ == "__main__":
    main()
