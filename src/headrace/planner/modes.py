"""Telling the user how experts will reach the GPU, and what would make that faster."""

from dataclasses import replace

from headrace.backends.cuda.offload import prefetch, slot_layout
from headrace.experts.layout import full_slot_bytes
from headrace.planner.machine import AMPLE
from headrace.planner.needs import RESIDENT_SLACK, Needs, experts_of
from headrace.planner.plan import Plan, PlannedStage
from headrace.planner.search import Search
from headrace.sizes import format_size


def expert_notes(needs: Needs, plan: Plan, *, unified: bool) -> list[str]:
    notes = (note for gpu in plan.gpus for note in _notes_on(gpu, needs, plan, unified=unified))
    return [*dict.fromkeys(notes)]


def _notes_on(gpu: PlannedStage, needs: Needs, plan: Plan, *, unified: bool) -> list[str]:
    if not (moes := gpu.placement.moes):
        return []
    name = gpu.device if len(plan.gpus) > 1 else "The GPU"
    experts = slot_layout.full_bytes(moes)
    lendable = gpu.account.footprint.full_slot_bytes - experts
    if gpu.placement.slot_bytes >= experts + lendable:
        return [f"{name} holds every expert of its layers."]
    held = f"{name} holds some of its layers' experts"
    every_expert = full_slot_bytes(experts_of(gpu.placement))
    if gpu.host_slot_bytes >= every_expert:
        notes = [f"{held}. RAM holds them all, so it fetches them ahead of their use."]
    elif unified:
        return [f"{held}. Others are read from disk into RAM, and copied from there."]
    elif gpu.host_slot_bytes + gpu.placement.slot_bytes - lendable >= every_expert:
        notes = [f"{held}. RAM is too small for them all, but holds the others."]
    else:
        notes = [
            f"{held}, and RAM holds others. The rest are read from disk when needed; "
            f"--ram {_ram_for_all(needs, plan)} would hold them all."
        ]
    if gpu.account.footprint.kv:
        notes.insert(0, "KV pages hold experts too, for as long as no conversation needs them.")
    nbytes = gpu.placement.slot_bytes - prefetch.staging_bytes(moes)
    layout = slot_layout.cut_slots(moes, nbytes, lendable)
    if not layout.fits_two_layers(moes):
        notes.append("Layer streaming needs more --vram, for two layers' experts beside a prompt.")
    return notes


def _ram_for_all(needs: Needs, plan: Plan) -> str:
    """With more RAM the planner may choose larger sizes, so they are chosen again. More
    snapshots take only what the experts leave."""
    search = Search(needs, AMPLE, [gpu.account.budget for gpu in plan.gpus])
    footprint = needs.ram(replace(search.best() or search.leanest(), ram_states=0))
    return format_size(footprint.fixed + footprint.full_slot_bytes + RESIDENT_SLACK, round_up=True)
