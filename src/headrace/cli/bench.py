"""`headrace bench`: prefill and decode speed on synthetic prompts."""

import json
from dataclasses import asdict
from statistics import median
from typing import Annotated

import typer

from headrace.cli.inputs import read_schema
from headrace.cli.options import ModelArgument, parse_sampling, tell, with_engine_options
from headrace.engine import load
from headrace.errors import RequestError
from headrace.frontend.sampling import sampling_for
from headrace.measure.bench import Bench, bench, warm
from headrace.measure.schema import documents
from headrace.measure.tables import figure, shares, table
from headrace.measure.timing import seconds_to_first_token
from headrace.measure.workload import FIRST_ID, Workload, with_room
from headrace.planner import EngineArgs
from headrace.planner.preflight import open_to_run
from headrace.text import load_text

VERSION = 1  # of the JSON object's layout


@with_engine_options
def command(
    model: ModelArgument,
    engine_args: EngineArgs,
    prompt: Annotated[int, typer.Option(help="Prompt tokens in each sequence.", min=1)] = 1024,
    decode: Annotated[int, typer.Option(help="Tokens to decode in each sequence.", min=1)] = 256,
    sequences: Annotated[int, typer.Option(help="Sequences decoded together.", min=1)] = 1,
    repeats: Annotated[int, typer.Option(help="Passes, each from another id.", min=1)] = 3,
    first_id: Annotated[int, typer.Option(help="The first prompt's first id.", min=0)] = FIRST_ID,
    sampling: Annotated[
        list[str] | None,
        typer.Option(help="Such as top_k=20; repeatable. Default: greedy.", metavar="NAME=VALUE"),
    ] = None,
    logprobs: Annotated[int | None, typer.Option(help="Alternatives to score.", min=0)] = None,
    json_schema: Annotated[
        str | None, typer.Option(help="Decode JSON that fits this schema, or the one in this file.")
    ] = None,
    append: Annotated[
        int, typer.Option(help="Also time adding this many tokens to the cached prompt.", min=0)
    ] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time prefill and decoding on prompts of consecutive token ids."""
    workload = Workload(prompt, decode, sequences)
    given = parse_sampling(sampling or [])
    if "max_tokens" in given:
        raise RequestError("The number of tokens is set by --decode, and not by max_tokens.")
    params = sampling_for(given, {}, greedy=True)
    schema = None if json_schema is None else read_schema(json_schema)
    engine_args = with_room(engine_args, [workload, Workload(prompt, append)])
    checkpoint = open_to_run(model, engine_args)
    constraint = None if schema is None else documents(load_text(checkpoint), schema)
    with load(checkpoint, engine_args, tell) as engine:
        startup_s = seconds_to_first_token(engine)
        result = bench(
            engine,
            workload,
            repeats,
            first_id,
            sampling=params,
            logprobs=logprobs,
            constraint=constraint,
            append=append,
        )
        plan = engine.plan.as_dict() if engine.plan else None
    if as_json:
        settings = {"version": VERSION, "model": checkpoint.name, "first_id": first_id}
        settings |= {
            "sampling": given,
            "logprobs": logprobs,
            "json_schema": schema,
            "append": append,
        }
        results = {"startup_s": startup_s, **asdict(result), "plan": plan}
        print(json.dumps(settings | asdict(workload) | results))
    else:
        print(_table(result, startup_s))


def _table(result: Bench, startup_s: float | None) -> str:
    speeds = {"Prefill": result.prefill_tok_s, "Decode": result.decode_tok_s}
    rows = [
        (phase, figure(median(warm(repeats)), "tok/s"), "  ".join(map(figure, repeats)))
        for phase, repeats in speeds.items()
    ]
    if milliseconds := [1000 * seconds for seconds in result.append_s]:
        each = "  ".join(map(figure, milliseconds))
        rows.append(
            ("First token after the append", figure(median(warm(milliseconds)), "ms"), each)
        )
    if drafted := sum(warm(result.drafted_tokens)):
        accepted = sum(warm(result.accepted_tokens))
        each = "  ".join(map("{}/{}".format, result.accepted_tokens, result.drafted_tokens))
        rows.append(("Drafts accepted", f"{accepted / drafted:.1%}", each))
    totals = {
        "Experts served from": shares(result.hit_rate),
        **{f"Decode traffic, {k}": figure(v, "GB/s") for k, v in result.achieved_gb_s.items()},
        "Start to first token": figure(startup_s, "s"),
        "Peak RAM": figure(result.peak_ram_bytes, "bytes"),
        "Peak GPU memory": figure(result.peak_vram_bytes, "bytes"),
    }
    rows += [(name, value, "") for name, value in totals.items()]
    return table(("Figure", "Warm repeats", "Each repeat"), rows)
