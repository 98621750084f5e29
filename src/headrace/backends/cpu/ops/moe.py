"""Routed experts: the kernels compute those at hand while the store reads the others."""

from time import perf_counter

from headrace.arrays import Floats, Ints
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.batch import Batch
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import (
    FLOAT_BYTES,
    Scratch,
    input_bytes,
    unit_scratch,
)
from headrace.experts.store import ExpertStore
from headrace.layers.ops import MoE, RMSNorm
from headrace.layers.values import Value

LABEL = "router and experts"


class CpuMoE(CpuOp[MoE]):
    def __init__(self, op: MoE, context: Context) -> None:
        super().__init__(op, context)
        self.wait_seconds = 0.0  # spent asking the store for experts, and waiting for them
        self._clock = 0
        self._store: ExpertStore | None = None
        self._following: tuple[CpuMoE, RMSNorm | None] | None = None
        memory, weights = context.memory, context.weights
        router, experts = weights.router(op.router), weights.experts(op)
        shared = weights.mlp(op.shared) if op.shared else lambda: None
        shared_gate = weights.linear(op.shared_gate) if op.shared_gate else lambda: None
        self._moe = memory.later(lambda: _kernels.MoE(router(), experts(), shared(), shared_gate()))
        self._dispatch = context.dispatch

        rows, hidden, width = context.rows, op.width(), op.shared.gate.width() if op.shared else 0
        memory.scratch(unit_scratch(op.expert_width, rows * op.top_k))
        memory.scratch(unit_scratch(width, rows))
        memory.scratch(
            Scratch(
                inputs=input_bytes(rows, hidden),
                router=rows * (len(op.experts) + 1) * FLOAT_BYTES,
                expert_outputs=rows * (op.top_k + bool(width)) * hidden * FLOAT_BYTES,
                remainders=input_bytes(min(rows, _kernels.UNIT_ROWS), max(hidden, width))
                if width
                else 0,
            )
        )

    def connect(
        self, store: ExpertStore, following: "tuple[CpuMoE, RMSNorm | None] | None"
    ) -> None:
        """`following` is the next layer's, with the norm that its router's input passes."""
        self._store, self._following = store, None if store.mapped else following

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x, norm = lowering.read_for_product(value.inputs[0])
        routed, router_norm = lowering.read_for_product(value.inputs[-1])
        out, scale, accumulates = lowering.target(value)

        def run(batch: Batch) -> None:
            inputs = batch.table(x), norm(), batch.table(routed), router_norm()
            self._apply(*self._dispatch().route(self._moe(), *inputs, batch.heat), batch.rows)
            if not accumulates:
                batch[out].fill(0)
            self._dispatch().add_to(batch.table(out), scale)
            if batch.prefetches and self._following:
                self._prefetch(batch.table(routed), *self._following)

        lowering.emit(Call(LABEL, run))

    def _apply(self, experts: Ints, heat: Floats, rows: int) -> None:
        assert self._store
        dispatch = self._dispatch()
        self._clock += rows
        asked = perf_counter()
        groups = self._store.fetch(self.op.layer, experts, heat, self._clock)
        self.wait_seconds += perf_counter() - asked
        if self.op.shared:
            dispatch.apply_shared()
        asked = perf_counter()
        for indices, addresses in groups:
            self.wait_seconds += perf_counter() - asked
            dispatch.apply(indices, addresses)
            asked = perf_counter()

    def _prefetch(self, x: _kernels.Table, following: "CpuMoE", norm: RMSNorm | None) -> None:
        """Run the next router early, so that the disk works while the next attention does. The
        less likely half of its choices gains nothing."""
        assert self._store
        native_norm = self.context.weights.optional_norm(norm)()
        guesses = self._dispatch().guess(following._moe(), x, native_norm)
        self._store.prefetch(following.op.layer, guesses[: len(guesses) // 2])
