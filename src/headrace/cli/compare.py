"""`headrace compare`: two sets of engine options, in paired fresh processes."""

import math
from pathlib import Path
from typing import Annotated

import typer

from headrace.checkpoint import open_checkpoint
from headrace.cli.evidence import errors_are_invalid, parse_counts, present
from headrace.cli.options import ModelArgument, parse_engine_options, tell
from headrace.errors import RequestError
from headrace.measure.compare.runner import plan_comparison, run_comparison
from headrace.measure.schedule import Arm
from headrace.measure.workload import Workload


def command(
    model: ModelArgument,
    a: Annotated[str, typer.Option("--a", help="The baseline's engine options, as one string.")],
    b: Annotated[str, typer.Option("--b", help="The candidate's engine options.")],
    out: Annotated[Path, typer.Option(help="A new folder for the evidence bundle.")],
    prompt: Annotated[str, typer.Option(help="Prompt lengths.", metavar="N[,N]")] = "1024",
    decode: Annotated[int, typer.Option(help="Tokens to decode in each sequence.", min=1)] = 128,
    sequences: Annotated[str, typer.Option(help="Sequences at once.", metavar="N[,N]")] = "1",
    pairs: Annotated[int, typer.Option(help="Pairs of timed runs; an even number.", min=4)] = 8,
    kl_tolerance: Annotated[
        float | None,
        typer.Option(help="Accept this mean KL divergence. Default: identical logits only."),
    ] = None,
    tie_margin: Annotated[
        float, typer.Option(help="A steady difference up to this share is a tie.")
    ] = 0.01,
) -> None:
    """Say whether B's engine options beat A's. Exit status 2 means invalid evidence."""
    with errors_are_invalid():
        if pairs % 2:
            raise RequestError("--pairs must be even, so that each arm goes first equally often")
        if kl_tolerance is not None and not 0 <= kl_tolerance < math.inf:
            raise RequestError(f"--kl-tolerance must be 0 or more, not {kl_tolerance}")
        if not 0 <= tie_margin < 1:
            raise RequestError(f"--tie-margin is a share, such as 0.01 for 1%, not {tie_margin}")
        options: dict[Arm, str] = {"A": a, "B": b}
        engine_args = {arm: parse_engine_options(line) for arm, line in options.items()}
        cases = [
            Workload(length, decode, count)
            for length in parse_counts("--prompt", prompt)
            for count in parse_counts("--sequences", sequences)
        ]
        checkpoint = open_checkpoint(model)
        comparison = plan_comparison(checkpoint, options, cases, pairs, kl_tolerance, tie_margin)
        summary = run_comparison(comparison, checkpoint, engine_args, out, tell)
    present(summary, out)
