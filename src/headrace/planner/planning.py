"""From a model, a machine and wishes to a plan, or to a refusal that says what would work."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from headrace.backends.cpu import loaded as cpu
from headrace.errors import BudgetError, DeviceError, ModelError
from headrace.layers.values import Op
from headrace.models import Model
from headrace.planner.budgets import (
    DISPLAY_MARGIN,
    Budget,
    ram_budget,
    unified_budgets,
    vram_budget,
)
from headrace.planner.engine_args import EngineArgs
from headrace.planner.images import plan_with_images
from headrace.planner.machine import Machine
from headrace.planner.needs import RESIDENT_SLACK, Needs, Sizes, least_bytes
from headrace.planner.plan import Account, Plan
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
    return plan_with_images(partial(_plan_for_text, model, machine), model, machine, engine_args)


def _plan_for_text(model: Model, machine: Machine, engine_args: EngineArgs) -> Plan:
    threads = engine_args.threads or machine.processors.useful_threads
    needs = Needs(model, engine_args, threads, machine.resident)
    ram, gpu = ram_budget(machine, engine_args.ram), machine.gpu
    insists_on_gpu = engine_args.device == "cuda" or engine_args.vram is not None
    if engine_args.device == "cpu":
        reason = "as asked"
    elif engine_args.trace:
        reason = "where --trace records the routing"
    elif problem := _gpu_problem(gpu, needs):
        if insists_on_gpu:
            asked = "--device cuda" if engine_args.device == "cuda" else "--vram"
            raise DeviceError(f"{asked} needs a GPU, but {problem}; --device cpu runs without one")
        reason = f"because {problem}"
    else:
        assert gpu
        why = "as asked" if insists_on_gpu else "the fastest device here"
        try:
            return _plan_on_gpu(needs, ram, gpu, f"Running on {gpu.name}, {why}.")
        except DoesNotFit as refusal:
            if insists_on_gpu:
                raise
            reason = f"not on {gpu.name}. {refusal}"
    if missing := _missing_kernel(needs, cpu.unsupported):
        raise ModelError(f"The CPU has no kernel for {missing}; use another model")
    return _plan(needs, ram, None, [f"Running on the CPU ({_count(threads, 'thread')}), {reason}."])


def _gpu_problem(gpu: Gpu | None, needs: Needs) -> str | None:
    if not gpu:
        return "no NVIDIA GPU was found"
    if gpu.problem:
        return f"{gpu.name} cannot be used: {gpu.problem}"
    from headrace.backends.cuda.loaded import unsupported  # the CPU path starts without it

    missing = _missing_kernel(needs, unsupported)
    return missing and f"{gpu.name} has no kernel for {missing}"


def _missing_kernel(needs: Needs, unsupported: Callable[[Op], str | None]) -> str | None:
    return next(filter(None, map(unsupported, needs.whole.ops)), None)


def _plan_on_gpu(needs: Needs, ram: Budget, gpu: Gpu, device_note: str) -> Plan:
    from headrace.planner.modes import expert_notes  # the CPU path starts without it

    asked, notes = needs.engine_args.vram, [device_note]
    if gpu.unified:
        notes.append(f"The GPU's memory is the machine's RAM, so the two share {ram.describe()}.")
        notes += filter(None, [ram.warning])
        ram, vram = unified_budgets(ram, _host_bytes(needs, ram.nbytes), asked)
    else:
        vram = vram_budget(gpu, asked)
        if gpu.has_display and not asked:
            notes.append(
                f"It drives a display, so {format_size(DISPLAY_MARGIN)} of its memory stays free; "
                "--vram can take more."
            )
    plan = _plan(needs, ram, vram, notes)
    return replace(plan, notes=(*plan.notes, *expert_notes(needs, plan, unified=gpu.unified)))


def _host_bytes(needs: Needs, pool: int) -> int:
    """What the process keeps of a unified memory. Experts come before more snapshots."""
    search = Search(needs, pool, pool)
    sizes = replace(search.best() or search.leanest(), host_layers=0)
    on_gpu = needs.vram(sizes)
    if (
        least_bytes(needs.ram(sizes)) + RESIDENT_SLACK + on_gpu.fixed + on_gpu.full_slot_bytes
        > pool
    ):
        sizes = replace(sizes, ram_states=0)
    return least_bytes(needs.ram(sizes)) + RESIDENT_SLACK


def _plan(needs: Needs, ram: Budget, vram: Budget | None, device_notes: list[str]) -> Plan:
    search = Search(needs, ram.nbytes, vram.nbytes if vram else None)
    best = search.best()
    sizes = best or search.leanest()
    host, gpu = needs.placements(sizes)

    least_ram = least_bytes(needs.ram(search.leanest())) + RESIDENT_SLACK
    ram_account = Account.filled(ram.nbytes, least_ram, needs.ram(sizes))
    vram_account = None
    if gpu and vram:
        least_vram = least_bytes(needs.vram(search.leanest_on_gpu()))
        vram_account = Account.filled(vram.nbytes, least_vram, needs.vram(sizes))
        gpu = replace(gpu, slot_bytes=vram_account.slot_bytes)
    staging = _staging_share(needs, sizes, ram_account, gpu.slot_bytes if gpu else 0)

    warnings = [budget.warning for budget in (ram, vram) if budget and budget.warning]
    plan = Plan(
        notes=(
            *device_notes,
            *warnings,
            *needs.model.notes,
            *_size_notes(needs, sizes, search.wanted_context),
        ),
        threads=needs.threads,
        host_layers=sizes.host_layers,
        gpu_layers=needs.layers - sizes.host_layers,
        host=replace(host, slot_bytes=ram_account.slot_bytes - staging),
        gpu=gpu,
        gpu_host_slot_bytes=staging,
        cpu_share=0.0 if needs.engine_args.exact else needs.engine_args.cpu_share,
        ram=ram_account,
        vram=vram_account,
    )
    if not best:
        raise DoesNotFit(_refusal(needs, search, ram, vram), plan)
    return plan


def _staging_share(needs: Needs, sizes: Sizes, ram: Account, gpu_slot_bytes: int) -> int:
    """RAM's slots are shared in proportion to the experts that nothing faster holds."""
    least, full = needs.staging(sizes)
    if not full:
        return 0
    host_least = ram.footprint.least_slot_bytes - least
    host_full = ram.footprint.full_slot_bytes - full
    uncached = max(1, full - gpu_slot_bytes)
    share = ram.slot_bytes * uncached // (uncached + host_full)
    return min(max(share, least, ram.slot_bytes - host_full), full, ram.slot_bytes - host_least)


def _size_notes(needs: Needs, sizes: Sizes, wanted_context: int) -> list[str]:
    notes = []
    if 0 < sizes.host_layers < needs.layers:
        notes.append(
            f"The GPU's memory holds {needs.layers - sizes.host_layers} of the {needs.layers} "
            f"layers; the CPU runs the first {sizes.host_layers}."
            + " For a prompt they stream through the GPU."
            * sizes.streams
        )
    if sizes.context < wanted_context:
        notes.append(
            f"The context is {sizes.context:,} tokens instead of {wanted_context:,}, to fit the "
            "memory; choose another with --context."
        )
    trained = needs.model.trained_context
    if sizes.context > trained and needs.engine_args.sequences == 1:
        notes.append(f"The model was trained on {trained:,} tokens, so a sequence ends there.")
    return notes


def _refusal(needs: Needs, search: Search, ram: Budget, vram: Budget | None) -> str:
    sizes = search.leanest()
    footprint = needs.ram(sizes)
    budgets, remedy = ram.describe(), ram.remedy(least_bytes(footprint) + RESIDENT_SLACK)
    if vram:
        on_gpu = search.leanest_on_gpu()
        more_vram = vram.remedy(least_bytes(needs.vram(on_gpu)))
        budgets += f" and {vram.describe()}"
        if not search.fits_ram(on_gpu) and not search.fits_vram(sizes):
            more_ram = ram.remedy(least_bytes(needs.ram(on_gpu)) + RESIDENT_SLACK)
            remedy = f"{more_ram}; also {more_vram}"
        elif not search.fits_vram(sizes):
            remedy = more_vram
        elif search.fits_ram(on_gpu):
            remedy += f"; or else {more_vram}"
    footprints = [footprint, needs.vram(sizes)] if vram else [footprint]
    dense = sum(each.dense for each in footprints)
    memory = sum(each.kv + each.state for each in footprints)
    lower = ", or lower --context" if needs.engine_args.context else ""
    return (
        f"The model does not fit {budgets} (dense weights take {format_size(dense)} and a context "
        f"of {sizes.context:,} tokens {format_size(memory)}): {remedy}{lower}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
