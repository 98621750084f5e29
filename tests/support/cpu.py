"""Putting a CPU backend together without the planner."""

from contextlib import ExitStack, closing, contextmanager

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.placement import Capacity, Placement
from headrace.experts.layout import full_slot_bytes
from headrace.experts.store import ExpertStore


def place(hidden, *blocks, rows=64, pages=8, slots=8, kv_type="f16"):
    capacity = Capacity(
        context=64 * pages,
        pages=pages,
        state_slots=slots,
        sequences=4,
        step_rows=8,
        chunk=rows,
        window=rows,
        kv_type=kv_type,
    )
    return Placement(hidden, blocks, capacity)


def expert_sets(placement):
    return {moe.layer: moe.experts for moe in placement.moes}


@contextmanager
def cpu_backend(placement, threads=2, store=None):
    """Without a store of the caller's, every expert is resident."""
    with ExitStack() as stack:
        if store is None and (layers := expert_sets(placement)):
            store = stack.enter_context(closing(ExpertStore(layers, full_slot_bytes(layers))))
        yield stack.enter_context(closing(CpuBackend(placement, store, threads)))
