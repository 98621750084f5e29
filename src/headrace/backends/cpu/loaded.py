"""A placement's operations and programs on the CPU. Making them allocates nothing."""

from typing import Any

from headrace.backends.cpu import _kernels
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import FLOAT_BYTES, Memory, Scratch
from headrace.backends.cpu.ops import OPS
from headrace.backends.cpu.ops.moe import CpuMoE
from headrace.backends.cpu.weights import Weights
from headrace.backends.lowering import Program
from headrace.backends.placement import Footprint, Placement
from headrace.experts.layout import full_slot_bytes, least_slot_bytes
from headrace.experts.store import ExpertStore
from headrace.layers.ops import MoE, RMSNorm
from headrace.layers.trace import Trace
from headrace.layers.values import Op

THREAD_BYTES = 384 << 10  # the stack that a kernel's panels and tiles live on
LIBRARY_BYTES = 4 << 20  # the module's code, task lists, and one huge page of rounding
ROUTE_BYTES = 16  # bookkeeping for one token's choice of one expert


def unsupported(op: Op) -> str | None:
    """What the CPU has no kernel for."""
    kind = OPS.get(type(op))
    return kind.unsupported(op) if kind else type(op).__name__


class Loaded:
    def __init__(self, placement: Placement, threads: int) -> None:
        self._placement = placement
        stage, capacity = placement.stage, placement.capacity
        self.memory = memory = Memory(threads)
        dispatch = memory.later(lambda: _kernels.Dispatch(memory.runner()))
        self.context = context = Context(memory, Weights(memory), capacity, {}, dispatch)
        self._ops: dict[Op, CpuOp[Any]] = {op: OPS[type(op)](op, context) for op in stage.ops}
        self.moes = [op for op in self._ops.values() if isinstance(op, CpuMoE)]

        self.steps = {t: self._lower(t, "step") for t in stage.steps if t is not stage.head}
        self.prefills = {trace: self._lower(trace, "prefill") for trace in stage.prefills}
        if stage.head:
            self.prefills[stage.head] = self._lower(stage.head, "head")
            # Drawing a token takes a mass and an id for each entry of the vocabulary.
            memory.scratch(Scratch(router=8 * stage.head.outputs[0].width))
        sizes = [program.workspace_bytes(capacity.step_rows) for program in self.steps.values()]
        sizes += [program.workspace_bytes(capacity.chunk) for program in self.prefills.values()]
        self.workspace = memory.reserve(max(sizes, default=0), "workspace")
        memory.count(FLOAT_BYTES * capacity.pass_tokens * stage.stream_width, "workspace")

    def footprint(self) -> Footprint:
        """`runtime` covers this backend alone, not the interpreter or the tokenizer."""
        used, moes = self.memory.used, self._placement.moes
        experts = {moe.layer: moe.experts for moe in moes}
        top_k = max((moe.top_k for moe in moes), default=0)
        routes = self.context.rows * top_k * ROUTE_BYTES
        return Footprint(
            dense=used("dense"),
            kv=used("kv"),
            state=used("state"),
            workspace=used("workspace"),
            runtime=LIBRARY_BYTES + self.memory.threads * THREAD_BYTES + routes,
            least_slot_bytes=least_slot_bytes(experts, top_k) if experts else 0,
            full_slot_bytes=full_slot_bytes(experts) if experts else 0,
        )

    def connect(self, store: ExpertStore) -> None:
        values = self._placement.stage.values
        inputs = {value.op: value.inputs[-1].op for value in values if isinstance(value.op, MoE)}
        following: tuple[CpuMoE, RMSNorm | None] | None = None
        for moe in reversed(self.moes):
            moe.connect(store, following)
            following = moe, norm if isinstance(norm := inputs[moe.op], RMSNorm) else None

    def _lower(self, trace: Trace, purpose: str) -> Program[Call]:
        lowering = CpuLowering(trace, self.context.weights)
        for value in trace.values:
            if value not in lowering.fused:
                self._ops[value.op].lower(lowering, value)
        outputs = [lowering.read(value).buffer for value in trace.outputs]
        if purpose == "step":
            return lowering.program(outputs)
        return lowering.program(outputs, [*lowering.stream(outputs), *outputs[: purpose == "head"]])
