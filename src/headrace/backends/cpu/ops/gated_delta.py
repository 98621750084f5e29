"""The gated delta net, and its state as native/kernels/gated_delta.h lays it out."""

from functools import partial

import numpy as np

from headrace.arrays import Bytes, Floats
from headrace.backends.caches import as_bytes, recurrent_arrays
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.batch import Batch
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import CACHE_LINE, FLOAT_BYTES, round_up
from headrace.backends.cpu.ops.stateful import CpuStore, run_in_parts
from headrace.layers.ops import GatedDeltaNet
from headrace.layers.values import Value


class StateStore(CpuStore):
    def __init__(self, op: GatedDeltaNet, context: Context) -> None:
        self._op = op
        self._padded = op.value_heads, op.key_dim, round_up(op.value_dim, _kernels.COLUMN_TILE)
        floats = int(np.prod(self._padded)) + (op.taps - 1) * op.channels
        self.slot_bytes = round_up(floats * FLOAT_BYTES, CACHE_LINE)
        super().__init__(op.cache, context, self.slot_bytes)

    def export(self, unit: int) -> Bytes:
        recent, tiles = self._views(unit)
        return as_bytes(recent, tiles.reshape(self._padded)[..., : self._op.value_dim])

    def import_(self, unit: int, data: Bytes) -> None:
        (recent, tiles), given = self._views(unit), recurrent_arrays(self._op.cache, data)
        padded = np.zeros(self._padded, np.float32)
        padded[..., : self._op.value_dim] = given[1]
        recent[:], tiles[:] = given[0].ravel(), padded.reshape(tiles.shape)

    def _views(self, unit: int) -> tuple[Floats, Floats]:
        """The convolution's inputs, and the matrices as [head, key_dim, tile, column]."""
        op, floats = self._op, self.unit(unit).view(np.float32)
        matrices, rest = np.split(floats, [np.prod(self._padded)])
        tiles = matrices.reshape(op.value_heads, -1, op.key_dim, _kernels.COLUMN_TILE).swapaxes(
            1, 2
        )
        return rest[: (op.taps - 1) * op.channels], tiles


class CpuGatedDelta(CpuOp[GatedDeltaNet]):
    def __init__(self, op: GatedDeltaNet, context: Context) -> None:
        super().__init__(op, context)
        self._store = store = StateStore(op, context)
        convolution, decay, time_bias = map(
            context.memory.floats, (op.convolution, op.decay, op.time_bias)
        )
        output_norm = context.weights.norm(op.output_norm)
        self._kernel = context.memory.later(
            lambda: _kernels.GatedDeltaNet(
                key_heads=op.key_heads,
                value_heads=op.value_heads,
                key_dim=op.key_dim,
                value_dim=op.value_dim,
                convolution=convolution().reshape(-1, op.taps).T.ravel(),
                rates=-np.exp(decay()) if op.decay_is_log else decay(),
                time_bias=time_bias(),
                output_norm=output_norm(),
                tiled=op.tiled,
                sigmoid_gate=op.sigmoid_gate,
                states=store.memory(),
                slots=context.capacity.state_slots,
            )
        )

    @staticmethod
    def unsupported(op: GatedDeltaNet) -> str | None:
        if max(op.key_dim, op.value_dim) > _kernels.MOST_HEAD_DIM or op.taps > _kernels.MOST_TAPS:
            return f"delta-rule heads of {op.key_dim} by {op.value_dim} with {op.taps} taps"
        return None

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x, out = lowering.consume(value.inputs[0], value), lowering.write(value)
        runner, store = self.context.memory.runner, self._store

        def run(batch: Batch) -> None:
            run_in_parts(partial(self._kernel().run, runner()), store, batch, (x, out))

        # Each state is read, then written.
        lowering.emit(Call("delta rule", run, lambda b: 2 * len(b.spans) * store.slot_bytes))
