"""`headrace plan` for a GGUF repository: each quantisation's tiers, and which to take."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from headrace.checkpoint import Checkpoint
from headrace.checkpoint.hub.model import HubModel
from headrace.checkpoint.hub.remote import HubError
from headrace.cli.columns import columns, percent, printable
from headrace.errors import BudgetError, ModelError
from headrace.frontend.progress import ProgressLine
from headrace.planner import DoesNotFit, Plan
from headrace.planner.quantisations import Candidate, bits_per_weight, experts_held, recommend
from headrace.planner.speed import Estimator
from headrace.sizes import format_size

VERSION = 1
HEADINGS = (
    *("QUANT", "Size", "Bits", "Context", "GPU layers", "GPU experts", "RAM experts"),
    *("Prefill tok/s", "Decode tok/s", ""),
)


@dataclass(frozen=True)
class Row:
    quant: str
    nbytes: int
    bits_per_weight: float | None = None
    plan: dict[str, Any] | None = None
    problem: str | None = None

    @property
    def candidate(self) -> Candidate | None:
        if self.problem or not (self.plan and self.bits_per_weight):
            return None
        return Candidate(self.quant, self.bits_per_weight, self.plan)


def show_choices(
    model: HubModel,
    plan_for: Callable[[Checkpoint], Plan],
    estimator: Estimator,
    as_json: bool,
    more: dict[str, object],
) -> None:
    choices = sorted(model.choices().items(), key=lambda choice: choice[1])
    rows: list[Row] = []
    with ProgressLine() as line:
        for quant, nbytes in choices:
            line.show("Reading headers", len(rows) / len(choices))
            rows.append(_assess(model, Row(quant, nbytes), plan_for, estimator))
    candidates = [row.candidate for row in rows if row.candidate]
    best, reason = recommend(candidates) if candidates else (None, "")
    name = str(replace(model.name, quant=best.quant)) if best else None
    if as_json:
        listed = [asdict(row) for row in rows]
        print(
            json.dumps({"version": VERSION, "quantisations": listed, "recommended": name, **more})
        )
    elif best and name:
        print(best.plan["notes"][0], _table(rows), f"Take {printable(name)}: {reason}.", sep="\n\n")
    else:
        print(_table(rows), flush=True)
    if not best:
        error = BudgetError if rows[0].plan else ModelError
        raise error(f"No quantisation can run. Of {rows[0].quant}: {rows[0].problem}")


def _assess(
    model: HubModel, row: Row, plan_for: Callable[[Checkpoint], Plan], estimator: Estimator
) -> Row:
    try:
        with model.preview(row.quant) as preview:
            try:
                plan, problem = plan_for(preview.checkpoint), preview.lack_of_room
            except DoesNotFit as refusal:
                plan, problem = refusal.leanest, str(refusal)
            bits = round(bits_per_weight(preview.checkpoint), 2)
            described = plan.as_dict() | {"estimate": None if problem else estimator(plan)}
            return replace(row, bits_per_weight=bits, plan=described, problem=problem)
    except HubError:
        raise
    except ModelError as error:
        return replace(row, problem=str(error))


def _table(rows: list[Row]) -> str:
    return columns([HEADINGS, *map(_cells, rows)])


def _cells(row: Row) -> tuple[str, ...]:
    bits = f"{row.bits_per_weight:.1f}" if row.bits_per_weight else "-"
    start = row.quant, format_size(row.nbytes), bits
    if not (candidate := row.candidate):
        return *start, *"-" * 6, row.problem or ""
    plan = candidate.plan
    return (
        *start,
        f"{plan['context']:,}",
        f"{plan['gpu_layers']}/{plan['gpu_layers'] + plan['cpu_layers']}",
        percent(experts_held(plan["vram"])),
        "-" if candidate.all_on_gpu else percent(experts_held(plan["ram"])),
        *((f"~{speed:,g}" for speed in plan["estimate"].values()) if plan["estimate"] else "--"),
        "reads from disk" if candidate.needs_disk else "",
    )
