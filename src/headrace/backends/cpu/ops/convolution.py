"""The dilated convolution, in NumPy."""

import numpy as np

from headrace.arrays import Floats
from headrace.backends.caches import between_snapshots
from headrace.backends.cpu.batch import Batch, Rows
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import FLOAT_BYTES
from headrace.backends.cpu.ops.elementwise import sigmoid
from headrace.backends.cpu.ops.stateful import PlainStore
from headrace.backends.protocol import Span
from headrace.layers.ngrams import Convolution
from headrace.layers.values import Value


class CpuConvolution(CpuOp[Convolution]):
    def __init__(self, op: Convolution, context: Context) -> None:
        super().__init__(op, context)
        self._store, read = PlainStore(op.cache, context), context.memory.floats(op.weight)
        self._taps = context.memory.later(lambda: read().reshape(-1, op.taps).T.copy())

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        scratch = Rows(lowering.buffer(FLOAT_BYTES * value.width), value.width)
        places = lowering.read(value.inputs[0]), lowering.write(value), scratch

        def run(batch: Batch) -> None:
            row = 0
            for span in batch.spans:
                for part, slot in between_snapshots(span):
                    self._advance(part, *(batch[rows][row : row + part.length] for rows in places))
                    row += part.length
                    if slot is not None:
                        self._store.copy(span.state, slot)

        lowering.emit(Call("convolution", run))

    def _advance(self, span: Span, x: Floats, out: Floats, scratch: Floats) -> None:
        op = self.op
        slots = self._store.memory().view(np.float32).reshape(-1, op.reach, op.width())
        recent = slots[span.state].copy() if span.start else np.zeros_like(slots[0])
        out[:] = 0
        for first, weights in zip(range(0, op.reach + 1, op.dilation), self._taps(), strict=True):
            before = recent[first : first + span.length]
            np.multiply(before, weights, out=scratch[: len(before)])
            np.multiply(x[: span.length - len(before)], weights, out=scratch[len(before) :])
            out += scratch
        out *= sigmoid(out, scratch)
        for token, slot in [*enumerate(span.trail[: span.length])] or [(len(x) - 1, span.state)]:
            slots[slot] = np.vstack([recent[token + 1 :], x[: token + 1][-op.reach :]])
