"""Decode speed at the default CPU share and at fixed ones: idle, busy, and on a slowed link.

    python -m benchmarks.tiers.cpu_share yardstick.gguf --options="--vram 8GiB --threads 8"

Every share decodes the same ids, starting from an empty cache. The shares take turns, and a figure
is the median of its rounds. The link is slowed by making a step's reads from the host queue for as
long as their bytes would take.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median
from subprocess import Popen

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import Engine, load
from headrace.measure.bench import bench
from headrace.measure.tables import table
from headrace.measure.workload import Workload

SHARES = (0.0, 0.25, 0.5, 0.75, 0.9)


@contextmanager
def busy_cores(count: int) -> Iterator[None]:
    with ExitStack() as running:
        for _ in range(count):
            spinner = running.enter_context(Popen([sys.executable, "-c", "while True: pass"]))
            running.callback(spinner.kill)
        yield


def row(
    engine: Engine, workload: Workload, link_gb_s: float | None, busy: int, rounds: int
) -> list[str]:
    gpu = engine.runner.gpu
    gpu.slots.link_bytes_per_second = link_gb_s and link_gb_s * 1e9
    gpu.cpu_share.calibrate(gpu)
    default = gpu.cpu_share.share, gpu.cpu_share.rival
    runs = {shares: [] for shares in (default, *((share, None) for share in SHARES))}
    for shares in [*runs] * rounds:
        gpu.cpu_share.share, gpu.cpu_share.rival = shares
        gpu.slots.empty()
        with busy_cores(busy):
            runs[shares] += bench(engine, workload, 1).decode_tok_s
    chosen, *fixed = map(median, runs.values())
    best = max(fixed)
    link = f"{link_gb_s:g} GB/s" if link_gb_s else "Full speed"
    return [
        f"{link}, {busy} cores busy" if busy else link,
        *(f"{speed:.0f}" for speed in fixed),
        f"{chosen:.0f}, from {default[0]:g}",
        f"{chosen / best:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--options", default="--vram 8GiB", help="engine options, as one string")
    parser.add_argument("--slow-link", type=float, default=6, help="in GB/s")
    parser.add_argument("--busy", type=int, default=12, help="cores that other programs take")
    parser.add_argument("--decode", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engine_args = replace(parse_engine_options(args.options), device="cuda")
    workload = Workload(1024, args.decode)
    with load(open_checkpoint(args.model), engine_args, tell) as engine:
        if not (engine.runner.gpu.slots and engine.runner.gpu.slots.host):
            raise SystemExit("Every expert fits the GPU, so none is missed; lower --vram.")
        bench(engine, workload, 1)
        cases = (None, 0), (None, args.busy), (args.slow_link, 0)
        rows = [row(engine, workload, *case, args.rounds) for case in cases]
    print(table(["Link", *map(str, SHARES), "Default", "Of the best"], rows))


if __name__ == "__main__":
    main()
