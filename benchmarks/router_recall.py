#!/usr/bin/env python3
"""How many of a layer's experts its router names when it is given the layer before's input.

    python benchmarks/router_recall.py yardstick.gguf --ids
    python benchmarks/router_recall.py granite-q4_k_m.gguf

This is the guess that the GPU's look-ahead makes. It runs on the CPU, over English text or, with
--ids, over the consecutive ids that the speed benchmarks use.
"""

import argparse
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.protocol import Span
from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.values import read_floats
from headrace.experts.store import ExpertStore
from headrace.measure.workload import FIRST_ID
from headrace.models import build_model
from headrace.planner import Wishes, make_plan, probe_machine
from headrace.planner.needs import experts_of
from headrace.text import load_text

TOKENS = 256


class Recording(CpuBackend):
    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.inputs = []

    def add_mixture(self, batch, block, scale) -> None:
        self.inputs.append((block, batch.hidden.copy()))
        super().add_mixture(batch, block, scale)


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
    model, tokens = build_model(checkpoint), list(range(FIRST_ID, FIRST_ID + TOKENS))
    if not args.ids:
        prose = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
        tokens = load_text(checkpoint).tokenizer.encode(prose)[:TOKENS]
    wishes = Wishes(device="cpu", context=2 * TOKENS, chunk=TOKENS)
    plan = make_plan(model, probe_machine(wishes), wishes)
    with (
        closing(ExpertStore(experts_of(plan.host), plan.host.slot_bytes)) as store,
        closing(Recording(plan.host, store, plan.threads)) as backend,
    ):
        span = Span(0, len(tokens), list(range(plan.capacity.pages)), 0)
        batch = backend.batch([span], backend.embed(model.embedding, tokens))
        for layer in model.layers:
            layer.forward(backend, batch)
        inputs = backend.inputs
    recalls = [
        chosen(block, earlier)[chosen(block, hidden)].mean()
        for (_, earlier), (block, hidden) in pairwise(inputs)
    ]
    print(f"Recall {np.mean(recalls):.1%}; by layer, from {min(recalls):.1%} to {max(recalls):.1%}")


if __name__ == "__main__":
    main()
