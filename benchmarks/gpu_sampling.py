#!/usr/bin/env python3
"""Decode speed of one sequence under several ways of sampling: the median of three replies."""

import argparse
from statistics import median

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import Engine, load
from headrace.engine.requests import Request, SamplingParams
from headrace.measure.tables import table
from headrace.measure.workload import FIRST_ID

WAYS = {
    "Top-k 20 and top-p 0.8": SamplingParams(temperature=0.7, top_k=20, top_p=0.8),
    "Top-p 0.95 alone, at temperature 5": SamplingParams(temperature=5.0, top_p=0.95),
    "Top-k 20 with a presence penalty": SamplingParams(
        temperature=0.7, top_k=20, presence_penalty=1.5
    ),
}
TOKENS = 128


def speed(engine: Engine, sampling: SamplingParams) -> float:
    *_, finished = engine.stream(Request([FIRST_ID], sampling, 1 + TOKENS, reuse=False))
    return TOKENS / finished.stats.decode_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--options", default="", help="engine options, as one string")
    args = parser.parse_args()
    with load(open_checkpoint(args.model), parse_engine_options(args.options), tell) as engine:
        rows = [
            [name, f"{median(speed(engine, sampling) for _ in range(3)):.0f}"]
            for name, sampling in WAYS.items()
        ]
    print(table(["SamplingParams", "tok/s"], rows))


if __name__ == "__main__":
    main()
