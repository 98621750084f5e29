"""Finding out what a model would take, in a process that then gives its memory back."""

from collections import Counter
from dataclasses import dataclass, replace

from headrace.errors import BudgetError
from headrace.models import build_model
from headrace.planner import EngineArgs, make_plan, probe_machine
from headrace.planner.budgets import vram_budget
from headrace.server.card import ModelCard, Weights
from headrace.server.launch import ModelArgs, open_model, warn_of_short_context
from headrace.server.service import processor_for
from headrace.server.supervisor.child import Answer
from headrace.server.supervisor.pool import Budgets
from headrace.sizes import MIB, format_size

_SLACK = 16 * MIB  # so that a worker, whose process differs a little, arrives at the same plan


@dataclass(frozen=True)
class Survey:
    card: ModelCard
    args: ModelArgs  # with the device, the context and the budgets settled
    share: Budgets
    all_vram: Counter[int]  # that the models may have together, of this one's GPUs
    notes: list[str]


def survey(args: ModelArgs, ram: int, reserved: int, totals: EngineArgs, answer: Answer) -> None:
    """`ram` and the `vram` of `totals` are for all models, less the RAM `reserved` for the
    supervisor."""
    own = args.engine_args
    most_ram = min(own.ram or ram, ram - reserved)
    try:
        roomy = replace(own, ram=max(1, most_ram - _SLACK))
        checkpoint, text, engine_args = open_model(replace(args, engine_args=roomy))
        model, machine = build_model(checkpoint), probe_machine(engine_args)
        plan = make_plan(model, machine, engine_args)
    except BudgetError as error:
        kept = format_size(_SLACK + (reserved if most_ram == ram - reserved else 0), round_up=True)
        raise BudgetError(f"{error}. Supervising takes {kept} more, so add that.") from None

    vrams = tuple(min(gpu.account.planned + _SLACK, gpu.account.budget) for gpu in plan.gpus)
    vram, all_vram = Counter[int](), Counter[int]()
    for gpu, nbytes in zip(machine.gpus, vrams, strict=False):
        vram[gpu.ordinal] += nbytes
        all_vram[gpu.ordinal] = vram_budget(gpu, totals.vram_on(gpu.ordinal)).nbytes
    # With unified memory, --ram covers the GPU's too.
    share = Budgets(plan.ram.planned + _SLACK + vram.total() * machine.is_unified, vram)
    settled = replace(
        own,
        device=",".join(gpu.device for gpu in plan.gpus) or "cpu",
        context=plan.capacity.context,
        image_tokens=plan.image_tokens,
        ram=share.ram,
        vram=vrams or None,
    )
    name, context = args.name or checkpoint.name, min(plan.capacity.context, model.trained_context)
    processor = processor_for(text, context, args.settings, model, plan)
    notes = list(plan.notes)
    warn_of_short_context(context, model, notes.append)
    settings = replace(args.settings, request_ram=engine_args.other_ram, least_request_ram=None)
    answer(
        Survey(
            ModelCard.of(name, Weights.of(checkpoint), model, plan, processor),
            replace(args, name=name, engine_args=settled, settings=settings),
            share,
            all_vram,
            notes,
        )
    )
