"""A placement's operations and programs on the GPU, or only the count of their memory."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from headrace.backends.cuda import steps
from headrace.backends.cuda.batch import ROW
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp, Launch
from headrace.backends.cuda.offload import prefetch, slot_layout
from headrace.backends.cuda.offload.dense_streaming import Overlay
from headrace.backends.cuda.offload.host_tier import ASSIST_BYTES
from headrace.backends.cuda.offload.slot_tables import SlotTables
from headrace.backends.cuda.offload.snapshot_ram import SnapshotRam
from headrace.backends.cuda.ops.attention.op import DeviceAttention
from headrace.backends.cuda.ops.convolution.op import DeviceConvolution
from headrace.backends.cuda.ops.gated_delta.op import DELTA_CHUNK, DeviceGatedDelta
from headrace.backends.cuda.ops.gemm import launch as gemm
from headrace.backends.cuda.ops.gemm.op import DeviceLinear, DeviceMLP
from headrace.backends.cuda.ops.latent.op import DeviceLatentAttention
from headrace.backends.cuda.ops.moe.op import DeviceMoE
from headrace.backends.cuda.ops.norm import elementwise
from headrace.backends.cuda.ops.norm.launch import F32
from headrace.backends.cuda.ops.norm.op import (
    DeviceAdd,
    DeviceConcat,
    DeviceEmbedding,
    DeviceRMSNorm,
)
from headrace.backends.cuda.ops.sampling.launch import SamplerBuffers
from headrace.backends.cuda.ops.sparse.attention import DeviceSparseAttention
from headrace.backends.cuda.ops.sparse.indexer import DeviceIndexer
from headrace.backends.cuda.ops.streams import op as streams
from headrace.backends.cuda.runtime.arena import Ledger
from headrace.backends.cuda.runtime.kernel import ceil_div, round_up
from headrace.backends.cuda.weights import Weights
from headrace.backends.expert_tables import expert_bias_bytes
from headrace.backends.lowering import Program, aligned
from headrace.backends.placement import PAGE_TOKENS, Footprint, Placement
from headrace.layers import ops
from headrace.layers.latent import LatentAttention
from headrace.layers.ngrams import Convolution, NgramEmbedding
from headrace.layers.sparse import Indexer, SparseAttention
from headrace.layers.trace import Trace
from headrace.layers.values import Add, Op

OPS: dict[type[Op], type[DeviceOp[Any]]] = {
    **elementwise.OPS,
    **streams.OPS,
    Add: DeviceAdd,
    Convolution: DeviceConvolution,
    Indexer: DeviceIndexer,
    NgramEmbedding: DeviceEmbedding,
    SparseAttention: DeviceSparseAttention,
    ops.Attention: DeviceAttention,
    ops.Concat: DeviceConcat,
    ops.Embedding: DeviceEmbedding,
    ops.GatedDeltaNet: DeviceGatedDelta,
    LatentAttention: DeviceLatentAttention,
    ops.Linear: DeviceLinear,
    ops.MergedLinear: DeviceLinear,
    ops.MLP: DeviceMLP,
    ops.MoE: DeviceMoE,
    ops.RMSNorm: DeviceRMSNorm,
}

# Measured on an H100, as 270 MiB and the kernels' spills, for which the driver reserves room in
# every thread that the GPU can hold. Attention over an 8-bit cache spills the most.
CONTEXT_BYTES = {"f16": 312 << 20, "q8": 352 << 20}
GRAPH_BYTES_PER_LAYER = 128 << 10
CALIBRATION_GRAPHS = 2
HOST_BYTES = 400 << 20  # the driver's libraries, and the buffers for loading weights
# In a step a kernel starts while those before it still run, so their buffers are left alone.
STEP_LAG = 2


def unsupported(op: Op) -> str | None:
    """What the GPU has no kernel for."""
    if type(op) not in OPS:
        return type(op).__name__
    matrices = (gemm.unsupported(linear.weight) for linear in op.linears)
    return next(filter(None, matrices), None) or OPS[type(op)].unsupported(op)


class PassSizes(NamedTuple):
    """The parts of the memory that a prompt's pass borrows."""

    stream: int
    rows: int
    clock: int
    page_table: int
    workspace: int


class Loaded:
    def __init__(self, placement: Placement, arena: Ledger) -> None:
        self._placement = placement
        self._arena = arena
        stage, capacity = placement.stage, placement.capacity
        self.snapshot_ram = SnapshotRam(capacity)
        self.context = context = Context(
            arena, Weights(arena), capacity, stage.moes, {}, self.snapshot_ram
        )
        lower = _lowerer(stage.ops, context)
        self.steps = {trace: lower(trace, True) for trace in stage.steps}
        self.prefills = {trace: lower(trace, False) for trace in stage.prefills}
        self.overlays = self._lower_streamed_layers()
        self.buffers = steps.StepBuffers(arena, capacity, self.steps.values())
        self.catch_up_buffers = self.hidden = None
        if stage.mtp_catch_up and stage.mtp_step:
            self.catch_up_buffers = steps.StepBuffers(
                arena, capacity, [self.steps[stage.mtp_catch_up]]
            )
            self.hidden = steps.HiddenRows(arena, capacity, stage.mtp_step.outputs[1].width)
        # From ordinary memory, a chunk's would take a tenth as long as all its layers.
        first = next(iter(placement.streamed or stage.layers))
        width = 1 if first.input else first.lookups[0].width
        self.embeddings = (
            arena.pinned(4 * capacity.chunk * width).view(np.float32).reshape(capacity.chunk, -1)
        )
        self.sampler = None
        if stage.head:
            self.sampler = SamplerBuffers(arena, stage.head.outputs[0].width, capacity.step_rows)
        self.tables = SlotTables(arena, stage.moes) if stage.moes else None
        self.lendable = sum(self.pass_sizes(capacity.pass_tokens, capacity.chunk))

    def buffers_of(self, trace: Trace) -> steps.StepBuffers:
        """An MTP block catches up behind a running step, so it shares nothing with one."""
        return (
            self.catch_up_buffers if self.catch_up_buffers and not trace.outputs else self.buffers
        )

    def pass_sizes(self, tokens: int, longest_chunk: int) -> PassSizes:
        rows, placement = padded(longest_chunk), self._placement
        sizes = (
            4 * tokens * placement.stage.stream_width,
            ROW.size * tokens,
            4,
            4 * ceil_div(placement.capacity.context, PAGE_TOKENS),
            max(program.workspace_bytes(rows) for program in self.prefills.values()),
        )
        return PassSizes(*map(aligned, sizes))

    def footprint(self) -> Footprint:
        """A pass borrows from the slots where there are any, and so do the staging buffers."""
        used, stage, capacity = self._arena.used, self._placement.stage, self._placement.capacity
        borrowed = self.lendable if stage.moes else 0
        shares = 2 if stage.moes else 1  # the CPU's, and its rival
        graphs = shares * len(steps.buckets(capacity.step_rows)) + CALIBRATION_GRAPHS
        tables = sum(overlay.table_bytes for overlay in self.overlays.values())
        tables += sum(map(expert_bias_bytes, stage.moes)) + ASSIST_BYTES * bool(stage.moes)
        layers = len(stage.layers) + len(stage.steps) - 1
        # With fewer slots a step would run in waves, and its graph would outgrow its allowance.
        least = slot_layout.least_bytes(stage.moes, capacity.step_rows)
        full = slot_layout.full_bytes(stage.moes)
        return Footprint(
            dense=used["dense"],
            kv=used["kv"],
            state=used["state"],
            workspace=used["workspace"] + self.lendable - borrowed,
            runtime=CONTEXT_BYTES[capacity.kv_type] + graphs * layers * GRAPH_BYTES_PER_LAYER,
            least_slot_bytes=min(least + prefetch.staging_bytes(stage.moes), full) + borrowed,
            full_slot_bytes=full + borrowed,
            host=HOST_BYTES + self._arena.pinned_bytes + tables,
            host_state=self.snapshot_ram.slots * self.snapshot_ram.slot_bytes,
        )

    def _lower_streamed_layers(self) -> dict[Trace, Overlay]:
        """They take turns with the buffers."""
        layers, capacity = self._placement.streamed, self._placement.capacity
        buffers, overlays = self._placement.layer_buffers, {}
        for sharing in (layers[first::buffers] for first in range(buffers)):
            for layer in sharing:
                overlay = overlays[layer] = Overlay(self._arena)
                own = Context(
                    overlay, Weights(overlay), capacity, (), overlay.stores, SnapshotRam(capacity)
                )
                self.prefills[layer] = _lowerer((v.op for v in layer.values), own)(layer, False)
            self._arena.take(max((overlays[layer].used.total() for layer in sharing), default=0))
        return {layer: overlays[layer] for layer in layers}


def _lowerer(used: Iterable[Op], context: Context) -> Callable[[Trace, bool], Program[Launch]]:
    device_ops = {op: OPS[type(op)](op, context) for op in dict.fromkeys(used)}

    def lower(trace: Trace, is_step: bool) -> Program[Launch]:
        lowering = CudaLowering(trace, context.weights, is_step=is_step)
        for value in trace.values:
            if value not in lowering.fused:
                device_ops[value.op].lower(lowering, value)
                if value.op.caches:
                    lowering.note_cache(value)
        outputs = [lowering.read(value, F32) for value in trace.outputs]
        if is_step:
            return lowering.program(outputs, [*lowering.inputs.values()], STEP_LAG)
        return lowering.program(outputs, lowering.stream(outputs))

    return lower


def footprint(placement: Placement) -> Footprint:
    """Needs no GPU."""
    return Loaded(placement, Ledger()).footprint()


def padded(tokens: int) -> int:
    """A prompt's kernels may write whole tiles of rows."""
    return round_up(tokens, DELTA_CHUNK)
