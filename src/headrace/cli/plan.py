"""`headrace plan`: where every byte would go, from the model's headers alone."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.checkpoint import Checkpoint, open_checkpoint
from headrace.checkpoint.adapted import with_adapter
from headrace.checkpoint.locate import base_and_adapter, hub_name
from headrace.cli import serve
from headrace.cli.columns import percent, printable
from headrace.cli.options import (
    MODEL_HELP,
    RequestRamOption,
    ignoring_options_of,
    parse_request_ram,
    tell,
    with_engine_options,
)
from headrace.errors import DeviceError, HeadraceError
from headrace.models import build_model
from headrace.planner import DoesNotFit, EngineArgs, Plan, make_plan, probe_machine
from headrace.planner.machine import imagined_machine
from headrace.planner.quantisations import experts_held
from headrace.planner.rates import Rates
from headrace.planner.speed import Estimator, estimate
from headrace.server.budget import plan_with_requests, with_request_ram
from headrace.server.settings import SEQUENCES, Settings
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


@ignoring_options_of(serve.command)
@with_engine_options
def command(
    engine_args: EngineArgs,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    config: Annotated[
        Path | None, typer.Option(help="Plan each model of this file, as `serve` reads it.")
    ] = None,
    max_sequences: Annotated[
        int | None, typer.Option(help=f"Plan for `serve`, whose default is {SEQUENCES}.", min=1)
    ] = None,
    request_ram: RequestRamOption = None,
    elsewhere: Annotated[
        bool, typer.Option("--elsewhere", help="Plan for a machine that has --ram and --vram.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show how a model would use memory, without downloading it. Takes the options of `serve`."""
    engine_args = replace(engine_args, sequences=max_sequences or (SEQUENCES if config else 1))
    settings = with_request_ram(Settings(), parse_request_ram(request_ram), engine_args)
    if not config:
        if not model:
            raise typer.BadParameter("give a model, or --config", param_hint="MODEL")
        serves = max_sequences or request_ram
        return _plan(model, engine_args, settings if serves else None, elsewhere, as_json)
    from headrace.cli.serve_config import read_config  # these two are slow to import
    from headrace.server.launch import ModelArgs, side_by_side

    defaults = ModelArgs(model or "", engine_args, settings)
    served = [defaults] * bool(model) + read_config(config.expanduser(), defaults, request_ram)
    problems = []
    for index, args in enumerate(side_by_side(served)):
        name = args.name or args.model
        if not as_json:
            print("\n" * bool(index) + f"{printable(name)}:", flush=True)
        try:
            _plan(args.model, args.engine_args, args.settings, elsewhere, as_json, name=name)
        except HeadraceError as error:
            problems.append(f"Cannot serve {name}. {str(error).rstrip('.')}.")
    if problems:
        raise HeadraceError(" ".join(problems))


def _plan(
    model: str,
    engine_args: EngineArgs,
    settings: Settings | None,
    elsewhere: bool,
    as_json: bool,
    **more: object,
) -> None:
    """With `settings` it plans for a server. `more` goes into the JSON object."""
    machine = probe_machine(engine_args)
    has_gpus = machine.gpus and not any(gpu.problem for gpu in machine.gpus)
    is_here = not (elsewhere or (engine_args.vram and not has_gpus))
    if not is_here:
        machine = imagined_machine(machine, engine_args)

    base, adapter = base_and_adapter(model, engine_args.lora)

    def plan_for(checkpoint: Checkpoint) -> Plan:
        checkpoint = with_adapter(checkpoint, adapter)
        if settings:
            return plan_with_requests(build_model(checkpoint), machine, engine_args, settings)[0]
        return make_plan(build_model(checkpoint), machine, engine_args)

    def estimator(local: Checkpoint | None) -> Estimator:
        file = max(local.files, key=lambda path: path.stat().st_size) if local else None
        rates = Rates(machine, engine_args.threads or machine.processors.useful_threads, file)
        return lambda plan: _speed(plan, rates) if is_here else None

    name = hub_name(base)
    if name is None:
        checkpoint = open_checkpoint(base)
        return _show(plan_for, estimator(checkpoint), checkpoint, as_json, more)
    from headrace.checkpoint.hub.model import HubModel  # its client is slow to import
    from headrace.cli.plan_choices import show_choices

    remote = HubModel(name)
    if remote.is_cached:
        checkpoint = remote.open()
        _show(plan_for, estimator(checkpoint), checkpoint, as_json, more)
    elif remote.choices():
        show_choices(remote, plan_for, estimator(None), as_json, more)
    else:
        with remote.preview() as preview:
            nbytes = preview.bytes_to_download
            tell(preview.lack_of_room or f"{name} would download {format_size(nbytes)}.")
            more["download_bytes"] = nbytes
            _show(plan_for, estimator(None), preview.checkpoint, as_json, more)


def _speed(plan: Plan, rates: Rates) -> dict[str, float] | None:
    try:
        return estimate(plan, rates)._asdict()
    except (OSError, DeviceError) as error:  # the plan is of use without it
        tell(f"The speed cannot be estimated: {error}")
        return None


def _show(
    plan_for: Callable[[Checkpoint], Plan],
    estimator: Estimator,
    checkpoint: Checkpoint,
    as_json: bool,
    more: dict[str, object],
) -> None:
    refusal = None
    try:
        made = plan_for(checkpoint)
        plan = made.as_dict() | {"estimate": estimator(made)}
    except DoesNotFit as error:
        plan, refusal = error.leanest.as_dict() | {"estimate": None}, error
    report = json.dumps({**plan, "fits": not refusal, **more}) if as_json else describe(plan)
    print(report, flush=True)
    if refusal:
        raise refusal


def describe(plan: dict[str, Any]) -> str:
    accounts = [plan["ram"], *(gpu["vram"] for gpu in plan["gpus"])]
    rows = [("", "RAM", *(gpu["device"] if len(accounts) > 2 else "GPU" for gpu in plan["gpus"]))]
    for key, label in ROWS.items():
        figures = [account[key] for account in accounts]
        rows.append((label, *(format_size(n, round_up=key == "least_budget") for n in figures)))
    held = list(map(experts_held, accounts))
    if any(share is not None for share in held):
        rows.append(("Experts held", *map(percent, held)))
    table = [label.ljust(16) + "".join(cell.rjust(10) for cell in cells) for label, *cells in rows]
    sizes = (
        f"Context {plan['context']:,} tokens; prompts run in windows of {plan['window']:,} "
        f"and chunks of {plan['chunk']:,}."
    )
    if speed := plan["estimate"]:
        table += [
            "",
            f"Estimated speed: {speed['prefill_tok_s']:,g} tok/s in prefill, "
            f"and {speed['decode_tok_s']:,g} in decode.",
        ]
    return "\n".join([*plan["notes"], sizes, "", *table])
