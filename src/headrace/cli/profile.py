"""`headrace profile`: a decode step split by operation, transfer and wait."""

import json
from dataclasses import asdict, replace
from typing import Annotated

import typer

from headrace.cli.options import ModelArgument, tell, with_engine_options
from headrace.engine import load
from headrace.errors import RequestError
from headrace.measure.profile import KERNEL_STEPS, Profile, profile
from headrace.measure.stopwatch import Stopwatch
from headrace.measure.tables import figure, table
from headrace.measure.timing import seconds_to_first_token
from headrace.measure.traffic import GB
from headrace.measure.workload import Workload, with_room
from headrace.planner import EngineArgs
from headrace.planner.preflight import open_to_run

VERSION = 1  # of the JSON object's layout


@with_engine_options
def command(
    model: ModelArgument,
    engine_args: EngineArgs,
    prompt: Annotated[int, typer.Option(help="Prompt tokens in each sequence.", min=1)] = 1024,
    decode: Annotated[int, typer.Option(help="Steps to average over.", min=1)] = 64,
    sequences: Annotated[int, typer.Option(help="Sequences decoded together.", min=1)] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show where a decode step's time goes, with bytes moved and achieved bandwidth."""
    if engine_args.speculate not in ("off", "auto"):
        raise RequestError("profile splits plain steps of one token; drop --speculate")
    workload = Workload(prompt, decode, sequences)
    engine_args = with_room(
        replace(engine_args, speculate="off"), [replace(workload, decode=decode + KERNEL_STEPS)]
    )
    stopwatch = Stopwatch()
    with load(open_to_run(model, engine_args), engine_args, tell, wrap=stopwatch.wrap) as engine:
        seconds_to_first_token(engine)
        result = profile(engine, stopwatch, workload)
    print(json.dumps({"version": VERSION, **asdict(result)}) if as_json else _describe(result))


def _describe(result: Profile) -> str:
    step = result.step_seconds
    rows: list[tuple[str, ...]] = [
        (
            part.label,
            part.kind,
            f"{1000 * part.seconds:.3f}",
            f"{part.seconds / step:.1%}",
            *_traffic(part.nbytes, part.seconds),
        )
        for part in result.parts
    ]
    rows.append(("measured step", "", f"{1000 * step:.3f}", "100.0%", "", ""))
    lines = [table(("Part", "Kind", "ms", "Share", "Bytes", "GB/s"), rows), ""]
    for path, nbytes in (("disk to RAM", result.disk_bytes), ("RAM to GPU", result.link_bytes)):
        if nbytes is not None:
            lines.append("Moved {}: {} a step, {} GB/s.".format(path, *_traffic(nbytes, step)))
    if result.kernel_ratio is not None:
        lines.append(
            f"As timed, the kernels summed to {result.kernel_ratio:.0%} of the GPU's time in a "
            "measured step, and are scaled to that."
        )
    return "\n".join(lines)


def _traffic(nbytes: float | None, seconds: float) -> tuple[str, str]:
    if nbytes is None or not seconds:
        return figure(nbytes, "bytes"), ""
    return figure(nbytes, "bytes"), figure(nbytes / seconds / GB)
