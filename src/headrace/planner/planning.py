"""From a model, a machine and wishes to a plan, or to a refusal that says what would work."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from headrace.backends.cpu import loaded as cpu
from headrace.backends.placement import Placement
from headrace.errors import BudgetError, DeviceError, ModelError, RequestError
from headrace.layers.values import Op
from headrace.models import Model
from headrace.planner.budgets import (
    DISPLAY_MARGIN,
    Budget,
    describe_each,
    ram_budget,
    remedy_for_each,
    unified_budgets,
    vram_budgets,
)
from headrace.planner.drafts import plan_with_drafts
from headrace.planner.engine_args import EngineArgs
from headrace.planner.images import plan_with_images
from headrace.planner.machine import Machine
from headrace.planner.needs import RESIDENT_SLACK, Needs, Sizes, host_tier_bytes, least_bytes
from headrace.planner.plan import Account, Plan, PlannedStage
from headrace.planner.search import Search
from headrace.platform.gpus import Gpu
from headrace.sizes import format_size


class DoesNotFit(BudgetError):
    """`leanest` is the plan that came nearest, and exceeds a budget."""

    def __init__(self, message: str, leanest: Plan) -> None:
        super().__init__(message)
        self.leanest = leanest


def make_plan(model: Model, machine: Machine, engine_args: EngineArgs) -> Plan:
    """Reads no file and allocates nothing."""
    plan_for_text = partial(plan_with_drafts, partial(_plan_for_text, model, machine), model)
    return plan_with_images(plan_for_text, model, machine, engine_args)


def _plan_for_text(model: Model, machine: Machine, engine_args: EngineArgs) -> Plan:
    threads = engine_args.threads or machine.processors.useful_threads
    needs = Needs(model, engine_args, threads, machine.resident)
    ram, gpus = ram_budget(machine, engine_args.ram), machine.gpus
    insists_on_gpu = engine_args.insists_on_gpu
    if engine_args.device == "cpu":
        reason = "as asked"
    elif engine_args.trace:
        reason = "where --trace records the routing"
    elif problem := _gpu_problem(gpus, needs):
        if insists_on_gpu:
            asked = "--vram" if engine_args.device == "auto" else f"--device {engine_args.device}"
            raise DeviceError(f"{asked} needs a GPU, but {problem}; --device cpu runs without one")
        reason = f"because {problem}"
    else:
        names = " and ".join(gpu.name for gpu in gpus)
        why = "as asked" if insists_on_gpu else "the fastest device here"
        try:
            return _plan_on_gpus(needs, ram, gpus, f"Running on {names}, {why}.")
        except DoesNotFit as refusal:
            if insists_on_gpu:
                raise
            reason = f"not on {names}. {refusal}"
    if missing := _missing_kernel(needs, cpu.unsupported):
        raise ModelError(f"The CPU has no kernel for {missing}; use another model")
    return _plan(needs, ram, [], [f"Running on the CPU ({_count(threads, 'thread')}), {reason}."])


def _gpu_problem(gpus: Sequence[Gpu], needs: Needs) -> str | None:
    if not gpus:
        return "no NVIDIA GPU was found"
    for gpu in gpus:
        if gpu.problem:
            return f"{gpu.name} cannot be used: {gpu.problem}"
        if gpu.unified and len(gpus) > 1:
            return f"{gpu.name} has no memory of its own, so it cannot be one of several"
    from headrace.backends.cuda.loaded import unsupported  # the CPU path starts without it

    missing = _missing_kernel(needs, unsupported)
    return missing and f"{gpus[0].name} has no kernel for {missing}"


def _missing_kernel(needs: Needs, unsupported: Callable[[Op], str | None]) -> str | None:
    return next(filter(None, map(unsupported, needs.whole.ops)), None)


def _plan_on_gpus(needs: Needs, ram: Budget, gpus: Sequence[Gpu], device_note: str) -> Plan:
    from headrace.planner.modes import expert_notes  # the CPU path starts without it

    if len(gpus) > (parts := len(needs.model.cuts)):
        raise RequestError(
            f"This model's layers can be spread over {_count(parts, 'GPU')} at most; name fewer "
            "in --device."
        )
    asked, notes, unified = needs.engine_args.vrams, [device_note], gpus[0].unified
    if unified:
        notes.append(f"The GPU's memory is the machine's RAM, so the two share {ram.describe()}.")
        notes += filter(None, [ram.warning])
        ram, *vram = unified_budgets(ram, _host_bytes(needs, ram.nbytes), asked[0])
    else:
        vram = vram_budgets(gpus, asked)
        notes += (
            f"{f'cuda:{gpu.ordinal}' if len(gpus) > 1 else 'It'} drives a display, so "
            f"{format_size(DISPLAY_MARGIN)} of its memory stays free; --vram can take more."
            for gpu in gpus
            if gpu.has_display and not any(asked)
        )
    plan = _plan(needs, ram, vram, notes)
    return replace(plan, notes=(*plan.notes, *expert_notes(needs, plan, unified=unified)))


def _host_bytes(needs: Needs, pool: int) -> int:
    """What the process keeps of a unified memory. Experts come before more snapshots."""
    search = Search(needs, pool, [pool])
    sizes = replace(search.best() or search.leanest(), host_layers=0)
    (on_gpu,) = needs.vram(sizes)
    if (
        least_bytes(needs.ram(sizes)) + RESIDENT_SLACK + on_gpu.fixed + on_gpu.full_slot_bytes
        > pool
    ):
        sizes = replace(sizes, ram_states=0)
    return least_bytes(needs.ram(sizes)) + RESIDENT_SLACK


def _plan(needs: Needs, ram: Budget, vram: Sequence[Budget], device_notes: list[str]) -> Plan:
    search = Search(needs, ram.nbytes, [budget.nbytes for budget in vram])
    best = search.best()
    sizes = best or search.leanest()
    host, *placements = needs.placements(sizes)

    least_ram = least_bytes(needs.ram(search.leanest())) + RESIDENT_SLACK
    ram_account = Account.filled(ram.nbytes, least_ram, needs.ram(sizes))
    leanest = needs.vram(search.leanest_on_gpu()) if vram else []
    accounts = [
        Account.filled(budget.nbytes, least_bytes(least), footprint)
        for budget, least, footprint in zip(vram, leanest, needs.vram(sizes), strict=True)
    ]
    placements = [
        replace(placement, slot_bytes=account.slot_bytes)
        for placement, account in zip(placements, accounts, strict=True)
    ]
    tiers = _host_tiers(placements, ram_account)
    host = replace(host, slot_bytes=ram_account.slot_bytes - sum(tiers))
    gpus = tuple(map(PlannedStage, needs.engine_args.ordinals, placements, accounts, tiers))

    plan = Plan(
        notes=(
            *device_notes,
            *filter(None, (budget.warning for budget in (ram, *vram))),
            *needs.model.notes,
            *_layer_notes(needs, sizes, gpus),
            *_size_notes(needs, sizes, search.wanted_context),
        ),
        threads=needs.threads,
        stages=(PlannedStage(None, host, ram_account), *gpus),
        cpu_share=0.0 if needs.engine_args.exact else needs.engine_args.cpu_share,
    )
    if not best:
        raise DoesNotFit(_refusal(needs, search, ram, vram), plan)
    return plan


def _host_tiers(gpus: Sequence[Placement], ram: Account) -> list[int]:
    """RAM's slots are shared in proportion to the experts that nothing faster holds."""
    limits = [*map(host_tier_bytes, gpus)]
    uncached = [max(1, full - gpu.slot_bytes) for gpu, (_, full) in zip(gpus, limits, strict=True)]
    left, others_least = ram.slot_bytes, ram.footprint.least_slot_bytes
    others_full = ram.footprint.full_slot_bytes
    host_full = others_full - sum(full for _, full in limits)
    tiers = []
    for card, (least, full) in enumerate(limits):
        others_least, others_full = others_least - least, others_full - full
        share = left * uncached[card] // (sum(uncached[card:]) + host_full)
        tiers.append(min(max(share, least, left - others_full), full, left - others_least))
        left -= tiers[-1]
    return tiers


def _layer_notes(needs: Needs, sizes: Sizes, gpus: Sequence[PlannedStage]) -> list[str]:
    notes = []
    if gpus and sizes.host_layers:
        owner = "GPUs'" if len(gpus) > 1 else "GPU's"
        notes.append(
            f"The {owner} memory holds {needs.layers - sizes.host_layers} of the {needs.layers} "
            f"layers; the CPU runs the first {sizes.host_layers}."
            + f" For a prompt they stream through the {'first ' * (len(gpus) > 1)}GPU."
            * bool(sizes.layer_buffers)
        )
    if len(gpus) > 1:
        shares = (f"{gpu.device} runs {_count(gpu.layers, 'layer')}" for gpu in gpus)
        notes.append(f"{', then '.join(shares)}.")
    return notes


def _size_notes(needs: Needs, sizes: Sizes, wanted_context: int) -> list[str]:
    notes = []
    if sizes.context < wanted_context:
        notes.append(
            f"The context is {sizes.context:,} tokens instead of {wanted_context:,}, to fit the "
            "memory; choose another with --context."
        )
    trained = needs.model.trained_context
    if sizes.context > trained and needs.engine_args.sequences == 1:
        notes.append(f"The model was trained on {trained:,} tokens, so a sequence ends there.")
    return notes


def _refusal(needs: Needs, search: Search, ram: Budget, vram: Sequence[Budget]) -> str:
    sizes = search.leanest()
    footprint = needs.ram(sizes)
    budgets, remedy = ram.describe(), ram.remedy(least_bytes(footprint) + RESIDENT_SLACK)
    if vram:
        on_gpu = search.leanest_on_gpu()
        more_vram = remedy_for_each(vram, [*map(least_bytes, needs.vram(on_gpu))])
        budgets += f" and {describe_each(vram)}"
        if not search.fits_ram(on_gpu) and not search.fits_vram(sizes):
            more_ram = ram.remedy(least_bytes(needs.ram(on_gpu)) + RESIDENT_SLACK)
            remedy = f"{more_ram}; also {more_vram}"
        elif not search.fits_vram(sizes):
            remedy = more_vram
        elif search.fits_ram(on_gpu):
            remedy += f"; or else {more_vram}"
    footprints = [footprint, *needs.vram(sizes)]
    dense = sum(each.dense for each in footprints)
    memory = sum(each.kv + each.state for each in footprints)
    lower = ", or lower --context" if needs.engine_args.context else ""
    return (
        f"The model does not fit {budgets} (dense weights take {format_size(dense)} and a context "
        f"of {sizes.context:,} tokens {format_size(memory)}): {remedy}{lower}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
