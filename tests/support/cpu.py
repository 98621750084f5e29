"""Putting a CPU backend together without the planner, and running single operations on it."""

from contextlib import ExitStack, closing, contextmanager

import numpy as np

from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.placement import Capacity, Placement
from headrace.backends.protocol import Span
from headrace.experts.layout import full_slot_bytes
from headrace.experts.store import ExpertStore
from headrace.layers.ops import Concat
from headrace.layers.trace import Stage, Trace
from headrace.layers.values import Value


def place(function, width, rows=64, pages=8, slots=8, kv_type="f16"):
    """A stage that applies `function` to a value of this width, on up to `rows` in a step."""
    x = Value(width, Concat(), ())
    capacity = Capacity(
        context=64 * pages,
        pages=pages,
        state_slots=slots,
        sequences=4,
        step_rows=rows,
        chunk=rows,
        pass_tokens=rows,
        kv_type=kv_type,
    )
    return Placement(Stage(step=Trace.between(x, function(x))), capacity)


def forward(backend, rows, spans=None):
    """Runs what `place` made."""
    trace = backend.placement.stage.step
    return np.array(
        backend.forward(trace, spans or [Span(0, len(rows), [], 0)], {trace.input: rows})
    )


def expert_sets(placement):
    return {moe.layer: moe.experts for moe in placement.moes}


@contextmanager
def cpu_backend(placement, threads=2, store=None):
    """Without a store of the caller's, every expert is resident."""
    with ExitStack() as stack:
        if store is None and (layers := expert_sets(placement)):
            store = stack.enter_context(closing(ExpertStore(layers, full_slot_bytes(layers))))
        yield stack.enter_context(closing(CpuBackend(placement, store, threads)))
