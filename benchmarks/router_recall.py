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

from headrace.backends.placement import PAGE_TOKENS, Capacity, Placement
from headrace.backends.protocol import Span
from headrace.backends.reference.backend import ReferenceBackend
from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.values import read_floats
from headrace.engine.model_runner import ModelRunner
from headrace.layers.ops import MoE
from headrace.layers.trace import Trace
from headrace.layers.values import Value
from headrace.measure.workload import FIRST_ID
from headrace.models import Model, build_model
from headrace.text import load_text

TOKENS = 256


def router_inputs(model: Model, tokens: list[int]) -> list[tuple[Value, np.ndarray]]:
    """Each MoE's value, and the rows that the norm before it reads, from the NumPy backend."""
    stage, _ = model.stages()
    capacity = Capacity(TOKENS, TOKENS // PAGE_TOKENS, 1, 1, 1, TOKENS, TOKENS)
    backend = ReferenceBackend(Placement(stage, capacity))
    moes = [value for value in stage.values if isinstance(value.op, MoE)]
    trace = Trace.between(None, *(value.inputs[0].inputs[0] for value in moes))
    inputs = ModelRunner(model, capacity, backend).lookups(trace, tokens)
    rows = backend.run(trace, [Span(0, len(tokens), range(capacity.pages), 0)], inputs)
    return list(zip(moes, rows, strict=True))


def chosen(value: Value, hidden: np.ndarray) -> np.ndarray:
    """A mask by token and expert. Dividing by the norm would not change the order."""
    norm, router = value.inputs[0].op, value.op.router
    logits = hidden * (read_floats(norm.weight) + norm.offset) @ read_floats(router.gate.weight).T
    return logits >= np.sort(logits)[:, -router.top_k, None]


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
    inputs = router_inputs(build_model(checkpoint), tokens)
    recalls = [
        chosen(block, earlier)[chosen(block, hidden)].mean()
        for (_, earlier), (block, hidden) in pairwise(inputs)
    ]
    print(f"Recall {np.mean(recalls):.1%}; by layer, from {min(recalls):.1%} to {max(recalls):.1%}")


if __name__ == "__main__":
    main()
