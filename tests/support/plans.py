"""Made-up machines to plan for, and what every plan promises."""

from dataclasses import replace

from headrace.backends.cpu.loaded import Loaded
from headrace.backends.cuda.loaded import footprint as gpu_footprint
from headrace.backends.placement import PAGE_TOKENS
from headrace.planner import EngineArgs, Machine, make_plan
from headrace.planner.needs import host_tier_bytes
from headrace.platform.gpus import Gpu
from headrace.platform.memory import Memory
from headrace.platform.processors import Processors
from headrace.sizes import GIB, MIB

LAPTOP = Machine(Memory(128 * GIB, 120 * GIB), Processors(16, 8), resident=50 * MIB)
CARD = Gpu("Card", 80 * GIB, 80 * GIB, (8, 9))
DESKTOP = replace(LAPTOP, gpus=(CARD,))


def plan(model, machine=LAPTOP, speculate="off", **engine_args):
    return make_plan(model, machine, EngineArgs(speculate=speculate, **engine_args))


def check(made, model):
    """What every plan promises, worked out again from its placements."""
    host = Loaded(made.host, made.threads).footprint()
    assert host.least_slot_bytes <= made.host.slot_bytes <= host.full_slot_bytes
    used = host.fixed + made.host.slot_bytes + LAPTOP.resident
    for stage in made.gpus:
        gpu = gpu_footprint(stage.placement)
        room = stage.account.budget - gpu.fixed
        assert gpu.least_slot_bytes <= stage.placement.slot_bytes <= room
        least, full = host_tier_bytes(stage.placement)
        assert least <= stage.host_slot_bytes <= full
        used += gpu.host + stage.host_slot_bytes
    assert used <= made.ram.planned <= made.ram.budget
    assert sum((each.placement.stage.layers for each in made.stages), ()) == model.layers
    assert made.stages[-1].placement.stage.head
    sizes = made.capacity
    assert sizes.chunk <= sizes.pass_tokens <= sizes.context <= sizes.pages * PAGE_TOKENS
    assert sizes.pass_tokens == sizes.context or sizes.pass_tokens % sizes.chunk == 0
