"""`headrace simulate`: what more memory would buy, from a recorded run."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from headrace.experts.plots import as_svg, as_text
from headrace.experts.simulation import simulate
from headrace.experts.trace import read_trace
from headrace.platform.output_files import create_text, require_new
from headrace.sizes import GIB, format_size, parse_size

ASSUMED_DISK_RATE = GIB


def command(
    path: Annotated[Path, typer.Argument(metavar="TRACE", help="A file written by --trace.")],
    disk: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="What the disk reads in a second. Default: as recorded."),
    ] = None,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the curves.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Replay a routing trace at other budgets, beside LRU and the best possible policy."""
    if svg:
        require_new(svg, "--svg")
    trace = read_trace(path)
    given = parse_size(disk.removesuffix("/s")) if disk else None
    simulation = simulate(trace, given or trace.disk_rate or ASSUMED_DISK_RATE)
    if svg:
        with create_text(svg, "--svg") as file:
            file.write(as_svg(simulation))
    if as_json:
        print(json.dumps({"version": 1, **asdict(simulation)}))
        return
    source = "as given" if given else "as recorded" if trace.disk_rate else "assumed; set --disk"
    print(
        f"{simulation.tokens:,} generated tokens. Speeds are predictions from "
        f"{simulation.compute_seconds * 1000:.3g} ms of computing per token, as recorded,\n"
        f"and a disk that reads {format_size(int(simulation.disk_rate))}/s ({source}). "
        "--ram is the change from the recorded run.\n"
    )
    print(as_text(simulation, trace.slot_bytes))
