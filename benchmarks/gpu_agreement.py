#!/usr/bin/env python3
"""Compare the GPU's results with the CPU's on a model too large for the tests.

    logits MODEL [--cpu OPTIONS] [--gpu OPTIONS]   the whole model, in a prompt and in steps
    layer MODEL INPUTS.npy [--layer N]             one layer, against the NumPy reference

If INPUTS.npy is missing, `layer` only writes it: what reaches that layer as the CPU reads
prose.txt. The error is the median over tokens of each one's relative error. The exit status is 1 if
it exceeds 0.03.
"""

import argparse
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cuda.backend import CudaBackend
from headrace.backends.cuda.footprint import footprint
from headrace.backends.placement import PAGE_TOKENS, Capacity, Placement
from headrace.backends.protocol import Backend, Span
from headrace.backends.reference.backend import ReferenceBackend
from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import load
from headrace.engine.model_runner import Stage
from headrace.measure.timing import run_pass
from headrace.measure.workload import Workload
from headrace.models import build_model
from headrace.planner import EngineArgs
from headrace.text import load_text

BOUND = 0.03
TOKENS = 4 * PAGE_TOKENS
CAPACITY = Capacity(TOKENS, 4, 1, 1, 1, TOKENS, TOKENS)
PROMPT = Span(0, TOKENS, range(4), 0)


def error(found: Floats, expected: Floats) -> float:
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.median(errors))


def model_errors(args: argparse.Namespace) -> dict[str, float]:
    workload = Workload(args.prompt, args.decode)

    def logits(device: str, options: str) -> tuple[Floats, Floats]:
        engine_args = replace(parse_engine_options(options), device=device, context=1024)
        with load(open_checkpoint(args.model), engine_args, tell) as engine:
            ids, steps = workload.ids(0, engine.model.vocabulary_size), []
            run_pass(
                engine, workload, ids, forced=True, read_logits=lambda *of: steps.append(of[2])
            )
            return engine.logits(ids[0][: args.prompt]), np.stack(steps)

    errors = map(error, logits("cuda", args.gpu), logits("cpu", args.cpu))
    return dict(zip(("prompt", "steps"), errors, strict=True))


def after(backend: Backend, stage: Stage, hidden: Floats) -> Floats:
    backend.begin_prompt(PROMPT, TOKENS)
    batch = backend.batch([PROMPT], hidden.copy())
    for layer in stage.layers:
        layer.forward(backend, batch)
        backend.end_piece(batch)
    hidden = backend.read_hidden(batch).copy()
    backend.end_prompt()
    return hidden


def record_inputs(args: argparse.Namespace) -> None:
    checkpoint = open_checkpoint(args.model)
    prose = Path(__file__).with_name("prose.txt").read_text()
    tokens = load_text(checkpoint).tokenizer.encode(prose)[:TOKENS]
    with load(checkpoint, EngineArgs(device="cpu", context=512, chunk=TOKENS)) as engine:
        host = engine.runner.host
        stage = Stage(host, engine.model.layers[: args.layer])
        np.save(args.inputs, after(host, stage, engine.runner.embed(tokens)))


def layer_errors(args: argparse.Namespace) -> dict[str, float]:
    """Of what the layer adds to the residual stream."""
    model, inputs = build_model(open_checkpoint(args.model)), np.load(args.inputs)
    layers = [model.layers[args.layer]]
    # A step needs a head. The layer's own router does, and no other weights are then read.
    head = replace(
        model.head, norm=layers[0].feed_forward.norm, matrix=layers[0].feed_forward.router
    )
    placement = Placement(model.hidden_size, (*layers[0].blocks, head), CAPACITY)
    reference = ReferenceBackend(placement)
    expected = after(reference, Stage(reference, layers), inputs) - inputs
    placement = replace(placement, slot_bytes=footprint(placement).full_slot_bytes)
    with closing(CudaBackend(placement, 0, threads=1, cpu_share=0.0)) as gpu:
        stage = Stage(gpu, layers)
        gpu.prepare(stage, head)
        prompt = after(gpu, stage, inputs)
        steps = [
            gpu.start_step(
                [replace(PROMPT, start=at, length=1)], inputs[at : at + 1], stage, head, []
            ).hidden()[0]
            for at in range(TOKENS)
        ]
    return {"prompt": error(prompt - inputs, expected), "steps": error(steps - inputs, expected)}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    whole, layer = commands.add_parser("logits"), commands.add_parser("layer")
    for command in whole, layer:
        command.add_argument("model")
    whole.add_argument("--cpu", default="", help="engine options, as one string")
    whole.add_argument("--gpu", default="", help="engine options, as one string")
    whole.add_argument("--prompt", type=int, default=64)
    whole.add_argument("--decode", type=int, default=16)
    layer.add_argument("inputs", type=Path)
    layer.add_argument("--layer", type=int, default=12)
    args = parser.parse_args()
    if args.command == "layer" and not args.inputs.exists():
        record_inputs(args)
        print(f"Wrote {args.inputs}; run this again to compare.")
        return 0
    errors = layer_errors(args) if args.command == "layer" else model_errors(args)
    print(", ".join(f"{name} {value:.4f}" for name, value in errors.items()))
    return 0 if all(value <= BOUND for value in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
