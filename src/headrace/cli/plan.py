"""`headrace plan`: where every byte would go, from the model's headers alone."""

import json
from typing import Annotated

import typer

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import ModelArgument, with_engine_options
from headrace.models import build_model
from headrace.planner import Account, DoesNotFit, EngineArgs, Plan, make_plan, probe_machine
from headrace.sizes import format_size

ROWS = {
    "dense": "Dense weights",
    "kv": "KV cache",
    "state": "Recurrent state",
    "workspace": "Workspace",
    "runtime": "Runtime",
    "slots": "Expert slots",
    "planned": "Total",
    "budget": "Budget",
    "least_budget": "Smallest budget",
}


@with_engine_options
def command(
    model: ModelArgument,
    engine_args: EngineArgs,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how a model would use memory, and the smallest budget that works."""
    built = build_model(open_checkpoint(model))
    refusal = None
    try:
        plan = make_plan(built, probe_machine(engine_args), engine_args)
    except DoesNotFit as error:
        plan, refusal = error.leanest, error
    report = json.dumps({**plan.as_dict(), "fits": not refusal}) if as_json else describe(plan)
    print(report, flush=True)
    if refusal:
        raise refusal


def describe(plan: Plan) -> str:
    accounts = {"RAM": plan.ram, **({"GPU": plan.vram} if plan.vram else {})}
    rows = [("", *accounts)]
    for key, label in ROWS.items():
        figures = [account.as_dict()[key] for account in accounts.values()]
        rows.append((label, *(format_size(n, round_up=key == "least_budget") for n in figures)))
    if any(account.footprint.full_slot_bytes for account in accounts.values()):
        rows.append(("Experts held", *map(_held, accounts.values())))
    table = [label.ljust(16) + "".join(cell.rjust(10) for cell in cells) for label, *cells in rows]
    capacity = plan.capacity
    sizes = (
        f"Context {capacity.context:,} tokens; prompts run in windows of {capacity.window:,} "
        f"and chunks of {capacity.chunk:,}."
    )
    return "\n".join([*plan.notes, sizes, "", *table])


def _held(account: Account) -> str:
    full = account.footprint.full_slot_bytes
    return f"{100 * account.slot_bytes // full}%" if full else "-"
