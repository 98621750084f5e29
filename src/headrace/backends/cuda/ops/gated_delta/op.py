"""The gated delta net: one kernel in a step, and the chunked form in a prompt."""

from typing import NamedTuple

import numpy as np

from headrace.arrays import Bytes, Floats
from headrace.backends.caches import as_bytes, between_snapshots, recurrent_arrays
from headrace.backends.cuda.batch import ROW, DeviceBatch
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.norm.launch import F16, F32
from headrace.backends.cuda.runtime.kernel import (
    Arguments,
    CudaKernel,
    Target,
    TritonKernel,
    ceil_div,
    template,
)
from headrace.backends.cuda.stores import UnitArray
from headrace.backends.lowering import Buffer
from headrace.backends.protocol import Span
from headrace.checkpoint.values import read_floats
from headrace.layers.ops import GatedDeltaNet
from headrace.layers.values import Value

# These match the kernels in gated_delta.cuh.
INPUT_RUN, INPUT_WARPS, OUTPUT_WARPS = 16, 4, 8
SCAN_SLICE, DELTA_CHUNK = 32, 64


class DeviceStates(UnitArray):
    """Laid out as `DeltaShape` says: each head's matrix, then its own channels' last inputs."""

    def __init__(self, op: GatedDeltaNet, context: Context) -> None:
        self._op = op
        self._matrix = op.value_dim * op.key_dim
        self.head_floats = self._matrix + (op.taps - 1) * (2 * op.key_dim + op.value_dim)
        super().__init__(op.cache, context, 4 * op.value_heads * self.head_floats)

    def export(self, unit: int) -> Bytes:
        op, stored = self._op, super().export(unit)
        matrices, own_inputs = self._views(stored.view(np.float32))
        recent = np.empty((op.taps - 1, op.channels), np.float32)
        recent[:, self._channels()] = own_inputs
        return as_bytes(recent, matrices)

    def import_(self, unit: int, data: Bytes) -> None:
        stored = np.empty(self.unit_bytes // 4, np.float32)
        (matrices, own_inputs), given = self._views(stored), recurrent_arrays(self._op.cache, data)
        own_inputs[:], matrices[:] = given[0][:, self._channels()], given[1]
        super().import_(unit, stored.view(np.uint8))

    def _views(self, stored: Floats) -> tuple[Floats, Floats]:
        """As [head, key_dim, value_dim] and [tap, head, own channel]."""
        op = self._op
        matrices, inputs = np.split(stored.reshape(op.value_heads, -1), [self._matrix], axis=1)
        matrices = matrices.reshape(-1, op.value_dim, op.key_dim).swapaxes(1, 2)
        return matrices, inputs.reshape(op.value_heads, op.taps - 1, -1).swapaxes(0, 1)

    def _channels(self) -> np.ndarray:
        """Each head's own."""
        op, heads = self._op, np.arange(self._op.value_heads)
        key_heads = heads % op.key_heads if op.tiled else heads // (len(heads) // op.key_heads)
        width = op.key_heads * op.key_dim
        queries = np.arange(width).reshape(op.key_heads, -1)[key_heads]
        values = np.arange(2 * width, op.channels).reshape(len(heads), -1)
        return np.hstack([queries, queries + width, values])


class ChunkBuffers(NamedTuple):
    convolved: Buffer
    gates: Buffer
    results: Buffer
    solved_keys: Buffer
    solved_values: Buffer
    running_decays: Buffer


class DeviceGatedDelta(DeviceOp[GatedDeltaNet]):
    def __init__(self, op: GatedDeltaNet, context: Context) -> None:
        super().__init__(op, context)
        arena, weights = context.arena, context.weights
        self._states = DeviceStates(op, context)
        context.stores[op.cache] = self._states

        def rates() -> Floats:
            return -np.exp(read_floats(op.decay)) if op.decay_is_log else read_floats(op.decay)

        self._tables = {
            "convolution": weights.floats(op.convolution),
            "rates": arena.floats(op.value_heads, rates),
            "time_biases": weights.floats(op.time_bias),
            "norm": weights.norm(op.output_norm),
            "epsilon": op.output_norm.epsilon,
            "states": self._states.address(0),
        }
        sizes = op.key_heads, op.value_heads, op.key_dim, op.value_dim
        shape = template("DeltaShape", *sizes, op.taps, op.tiled, op.sigmoid_gate)
        self._step, self._inputs, self._outputs = (
            CudaKernel("gated_delta.cuh", template(name, shape))
            for name in ("DeltaStep", "DeltaInputs", "DeltaOutputs")
        )
        constants = (
            *zip(("KEY_HEADS", "HEADS", "KEY_DIM", "VALUE_DIM"), sizes, strict=True),
            ("TILED", op.tiled),
            ("LOG2_CHUNK", DELTA_CHUNK.bit_length() - 1),
        )
        # With four warps Triton takes Hopper's own matrix instructions, and 3.6 then builds a
        # kernel that faults for heads of 32 dimensions.
        warps, module = 4 if op.key_dim == op.value_dim == 128 else 2, "gated_delta.chunked"
        types = "*fp16", "*fp32", "*fp16", "*fp16", "*fp32", "i32"
        self._solve = TritonKernel(module, "solve_chunks", types, constants, warps, 1)
        constants += (("HEAD_STATE", self._states.head_floats),)
        scan_types = "*fp16", "*fp16", "*fp16", "*fp32", "*fp32", "*fp32", "i32", "i32"
        self._scans = {
            width: TritonKernel(
                module, "scan_chunks", scan_types, (*constants, ("SLICE", width)), warps, stages
            )
            for width, stages in ((SCAN_SLICE, 3), (2 * SCAN_SLICE, 1))
        }

    @staticmethod
    def unsupported(op: GatedDeltaNet) -> str | None:
        if {op.key_dim, op.value_dim} <= {32, 64, 128} and 1 < op.taps <= INPUT_RUN:
            return None
        return f"delta-rule heads of {op.key_dim} by {op.value_dim} dimensions with {op.taps} taps"

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        op, (source,) = self.op, value.inputs
        x, out = lowering.read(source, F32), lowering.write(value, F16)

        def shared(batch: DeviceBatch, first: int = 0) -> Arguments:
            projected, rows = batch[x] + 4 * first * source.width, batch.rows + first * ROW.size
            output = batch[out] + 2 * first * value.width
            return {"projected": projected, "rows": rows, **self._tables, "output": output}

        def step(batch: DeviceBatch) -> None:
            grid = op.value_heads, batch.tokens, 1
            traffic = 2 * batch.tokens * self._states.unit_bytes
            batch.launcher.launch("delta rule", self._step, grid, shared(batch), nbytes=traffic)

        if lowering.is_step:
            return lowering.emit(step)
        heads, width = op.value_heads, value.width
        sizes = 2 * op.channels, 8 * heads, 4 * width, 2 * heads * op.key_dim, 2 * width, 4 * heads
        buffers = ChunkBuffers(*map(lowering.buffer, sizes))

        def prefill(batch: DeviceBatch) -> None:
            assert batch.chunk
            span = batch.chunk.span
            for part, slot in between_snapshots(span):
                self._advance(batch, part, buffers, shared(batch, part.start - span.start))
                if slot is not None:
                    self._states.copy(span.state, slot)

        lowering.emit(prefill)

    def _scan_slice(self, target: Target) -> int:
        """A small card is faster with half the programs and no pipeline. Turing spills."""
        slices = self.op.value_dim // SCAN_SLICE
        is_crowded = slices * self.op.value_heads > target.multiprocessors and not target.is_roomy
        return (
            2 * SCAN_SLICE if is_crowded and slices > 1 and target.capability >= 80 else SCAN_SLICE
        )

    def _advance(
        self, batch: DeviceBatch, span: Span, buffers: ChunkBuffers, delta: Arguments
    ) -> None:
        op, tokens, launch = self.op, span.length, batch.launcher.launch
        convolved, gates, results, *rest = (batch[buffer] for buffer in buffers)
        inputs = {"convolved": convolved, "gates": gates}
        solved = dict(zip(buffers._fields[3:], rest, strict=True))
        units = ceil_div(2 * op.key_heads + op.value_heads, INPUT_WARPS)
        grid = ceil_div(tokens, INPUT_RUN), units, 1
        launch(
            "delta rule: convolve", self._inputs, grid, {"delta": delta, "tokens": tokens, **inputs}
        )
        grid = ceil_div(tokens, DELTA_CHUNK), op.value_heads, 1
        launch("delta rule: solve", self._solve, grid, {**inputs, **solved, "tokens": tokens})
        scanned = {
            "convolved": convolved,
            **solved,
            "states": self._states.address(span.state),
            "results": results,
            "tokens": tokens,
            "resumes": span.start > 0,
        }
        width = self._scan_slice(batch.launcher.target)
        grid = op.value_dim // width, op.value_heads, 1
        launch("delta rule: scan", self._scans[width], grid, scanned)
        grid = tokens, ceil_div(op.value_heads, OUTPUT_WARPS), 1
        launch(
            "delta rule: gated norm",
            self._outputs,
            grid,
            {"delta": delta, "tokens": tokens, "results": results},
        )
