#!/usr/bin/env python3
"""Time the CPU backend with and without reading the next layer's likely experts ahead.

Three backends, each with a pool of its own, take turns at every piece of the same English text:
a piece that fills the pool, a timed prompt, then single tokens. The second is a null control.
It takes three times --ram. slow_disk.c shows what a slower disk would give.
"""

import argparse
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.protocol import Span
from headrace.backends.sampling import GREEDY
from headrace.checkpoint import open_checkpoint
from headrace.engine.model_runner import ModelRunner
from headrace.experts.store import ExpertStore
from headrace.models import Model, build_model
from headrace.planner import EngineArgs, make_plan, probe_machine
from headrace.planner.needs import experts_of
from headrace.sizes import parse_size
from headrace.text import load_text

ARMS = {"Off": False, "Off again": False, "On": True}
PROMPT = 128


def feed(backend: CpuBackend, model: Model, span: Span, tokens: list[int]) -> None:
    runner, own = (
        ModelRunner(model, backend.placement.capacity, backend),
        tokens[span.start : span.end],
    )
    if span.length == 1:
        runner.start_step([span], own, [GREEDY])
        return
    with closing(backend.begin_prefill(span, span.length)) as prefill:
        for layer in model.layers:
            prefill.run(layer, span, runner.lookups(layer, own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ram", type=parse_size, required=True)
    parser.add_argument("--decode", type=int, default=96)
    args = parser.parse_args()

    checkpoint = open_checkpoint(args.model)
    model = build_model(checkpoint)
    prose = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
    tokens = load_text(checkpoint).tokenizer.encode(prose)[: 2 * PROMPT + args.decode]
    engine_args = EngineArgs(device="cpu", ram=args.ram, context=2048, chunk=PROMPT)
    plan = make_plan(model, probe_machine(engine_args), engine_args)
    pages = list(range(plan.capacity.pages))
    spans = [Span(start, PROMPT, pages, 0) for start in (0, PROMPT)]
    spans += [Span(start, 1, pages, 0) for start in range(2 * PROMPT, len(tokens))]

    seconds = np.zeros((len(ARMS), len(spans)))
    with ExitStack() as opened:
        stores, backends = [], []
        for prefetch in ARMS.values():
            store = ExpertStore(experts_of(plan.host), plan.host.slot_bytes)
            stores.append(opened.enter_context(closing(store)))
            backend = CpuBackend(plan.host, store, plan.threads, prefetch=prefetch)
            backends.append(opened.enter_context(closing(backend)))
        for piece, span in enumerate(spans):
            for arm in np.roll(range(len(ARMS)), piece):
                started = time.perf_counter()
                feed(backends[arm], model, span, tokens)
                seconds[arm, piece] = time.perf_counter() - started
        print(
            "| Look-ahead | Prefill, tokens/s | Decode, tokens/s | GB read |\n|---|---:|---:|---:|"
        )
        for name, store, (_, prefill, *steps) in zip(ARMS, stores, seconds, strict=True):
            print(
                f"| {name} | {PROMPT / prefill:.1f} | {len(steps) / sum(steps):.2f} "
                f"| {store.counters().disk_bytes / 1e9:.2f} |"
            )


if __name__ == "__main__":
    main()
