#!/usr/bin/env python3
"""How many of a layer's experts its router names when it is given the layer before's input.

    python benchmarks/router_recall.py yardstick.gguf --ids
    python benchmarks/router_recall.py granite-q4_k_m.gguf

This is the guess that the GPU's look-ahead makes. It runs on the CPU, over English text or, with
--ids, over the consecutive ids that the speed benchmarks use.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.values import read_floats
from headrace.engine import load
from headrace.measure.workload import FIRST_ID
from headrace.planner import EngineArgs
from headrace.text import load_text

TOKENS = 256


class Recording:
    """A backend that notes each mixture and its input."""

    def __init__(self, backend, inputs: list) -> None:
        self._backend, self._inputs = backend, inputs

    def __getattr__(self, name: str):
        return getattr(self._backend, name)

    def add_mixture(self, batch, block, scale) -> None:
        self._inputs.append((block, batch.hidden.copy()))
        self._backend.add_mixture(batch, block, scale)


def chosen(block, hidden: np.ndarray) -> np.ndarray:
    """A mask by token and expert. Dividing by the norm would not change the order."""
    weights = read_floats(block.norm.weight) + block.norm.offset
    logits = hidden * weights @ read_floats(block.router).T
    return logits >= np.sort(logits)[:, -block.top_k, None]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--ids", action="store_true")
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.model)
    tokens = list(range(FIRST_ID, FIRST_ID + TOKENS))
    if not args.ids:
        prose = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
        tokens = load_text(checkpoint).tokenizer.encode(prose)[:TOKENS]
    engine_args, inputs = EngineArgs(device="cpu", context=2 * TOKENS, chunk=TOKENS), []
    with load(checkpoint, engine_args, wrap=lambda backend: Recording(backend, inputs)) as engine:
        # A prompt's last token is a step of its own, so one is added and its rows are dropped.
        engine.logits([*tokens, tokens[-1]])
        del inputs[len(engine.plan.host.moes) :]
    recalls = [
        chosen(block, earlier)[chosen(block, hidden)].mean()
        for (_, earlier), (block, hidden) in pairwise(inputs)
    ]
    print(f"Recall {np.mean(recalls):.1%}; by layer, from {min(recalls):.1%} to {max(recalls):.1%}")


if __name__ == "__main__":
    main()
