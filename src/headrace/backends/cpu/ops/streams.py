"""Reading and adding to residual streams, in NumPy and with no large temporary arrays."""

from typing import Any

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cpu.batch import Batch, Rows
from headrace.backends.cpu.lowering import Call, CpuLowering, CpuOp
from headrace.backends.cpu.memory import FLOAT_BYTES
from headrace.backends.cpu.ops.elementwise import in_place, sigmoid
from headrace.layers.streams import GateStreams, InjectStreams, MixStreams
from headrace.layers.values import Op, Value

LABEL = "residual streams"


def _apart(streams: Floats, count: int) -> Floats:
    return streams.reshape(len(streams), count, -1)


class CpuMixStreams(CpuOp[MixStreams]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        streams, gates = lowering.read(value.inputs[0]), lowering.consume(value.inputs[1], value)
        out, count = lowering.write(value), self.op.count

        def run(batch: Batch) -> None:
            gated, mean = sigmoid(batch[gates], batch[gates]), batch[out]
            gated *= batch[streams]
            np.add.reduce(_apart(gated, count), axis=1, out=mean)
            mean /= count

        lowering.emit(Call(LABEL, run))


class CpuInjectStreams(CpuOp[InjectStreams]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x, logits = map(lowering.read, value.inputs[1:])
        streams, count = in_place(lowering, value), self.op.count
        scratch = Rows(lowering.buffer(FLOAT_BYTES * x.width), x.width)

        def run(batch: Batch) -> None:
            weights = 1 + np.tanh(batch[logits][:, -count:, None] / 2)  # twice the sigmoid
            apart, addend, weighted = _apart(batch[streams], count), batch[x], batch[scratch]
            for stream in range(count):
                apart[:, stream] += np.multiply(addend, weights[:, stream], out=weighted)

        lowering.emit(Call(LABEL, run))


class CpuGateStreams(CpuOp[GateStreams]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        queries, x = map(lowering.read, value.inputs[1:])
        keys, count = in_place(lowering, value), self.op.count

        def run(batch: Batch) -> None:
            apart = _apart(batch[keys], count)
            match = np.einsum("tsc,tsc->ts", apart, _apart(batch[queries], count)) * x.width**-0.5
            roots = np.sign(match) * np.sqrt(np.maximum(abs(match), 1e-6))
            np.multiply(sigmoid(roots, roots)[..., None], batch[x][:, None], out=apart)

        lowering.emit(Call(LABEL, run))


OPS: dict[type[Op], type[CpuOp[Any]]] = {
    GateStreams: CpuGateStreams,
    InjectStreams: CpuInjectStreams,
    MixStreams: CpuMixStreams,
}
