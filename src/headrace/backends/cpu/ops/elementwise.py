"""The element-wise operations. NumPy runs them, on the workspace and with no temporary arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.batch import Batch, Rows
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import FLOAT_BYTES, Later
from headrace.backends.cpu.ops.rowwise import LABEL
from headrace.checkpoint.tensor import Tensor
from headrace.layers.elementwise import GroupedRMSNorm, Multiply, Reorder, Scale, Slice, Unary
from headrace.layers.values import Op, Value


def sigmoid(x: Floats, out: Floats) -> Floats:
    """By way of tanh, which cannot overflow."""
    np.tanh(np.multiply(x, 0.5, out=out), out=out)
    out *= 0.5
    out += 0.5
    return out


def stored(context: Context, tensor: Tensor | None, offset: float = 0.0) -> Later[Floats]:
    """`offset` plus the tensor's numbers, or a single one without a tensor."""
    if not tensor:
        return lambda: np.ones(1, np.float32)
    read = context.memory.floats(tensor)
    return context.memory.later(lambda: read() + np.float32(offset))


def grouped_norm(op: GroupedRMSNorm, context: Context) -> Callable[[Floats, Floats], None]:
    """From its first argument to its second, which may be the same."""
    memory, gain = context.memory, stored(context, op.weight, op.offset)
    plain = memory.later(
        lambda: _kernels.RMSNorm(np.ones(op.group, np.float32), op.epsilon), FLOAT_BYTES * op.group
    )

    def run(x: Floats, out: Floats) -> None:
        groups, results = (_kernels.Table(rows.reshape(-1, op.group)) for rows in (x, out))
        memory.runner().normalise(groups, plain(), results)
        if op.weight:
            out.reshape(-1, len(gain()))[:] *= gain()

    return run


def in_place(lowering: CpuLowering, value: Value) -> Rows:
    """The value's place, which starts with its first input."""
    return lowering.write(value, lowering.consume(value.inputs[0], value))


class CpuSlice(CpuOp[Slice]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x, out = lowering.read(value.inputs[0]), lowering.write(value)
        columns = slice(self.op.first, self.op.first + self.op.count)
        lowering.emit(Call(LABEL, lambda batch: np.copyto(batch[out], batch[x][:, columns])))


class CpuReorder(CpuOp[Reorder]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x, out = lowering.read(value.inputs[0]), lowering.write(value)

        def run(batch: Batch) -> None:
            # The default mode would work in a copy.
            np.take(batch[x], self.op.columns, axis=1, out=batch[out], mode="clip")

        lowering.emit(Call(LABEL, run))


class CpuMultiply(CpuOp[Multiply]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        by, x = lowering.read(value.inputs[1]), in_place(lowering, value)
        lowering.emit(Call(LABEL, lambda batch: np.multiply(batch[x], batch[by], out=batch[x])))


class CpuScale(CpuOp[Scale]):
    def __init__(self, op: Scale, context: Context) -> None:
        super().__init__(op, context)
        self._weight = stored(context, op.weight)

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x = in_place(lowering, value)

        def run(batch: Batch) -> None:
            batch[x][:] *= self._weight() * np.float32(self.op.factor)

        lowering.emit(Call(LABEL, run))


class CpuUnary(CpuOp[Unary]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        op, rows = self.op, in_place(lowering, value)
        is_gated = op.kind in ("silu", "gelu_tanh")
        gates = Rows(lowering.buffer(FLOAT_BYTES * value.width), value.width) if is_gated else rows

        def run(batch: Batch) -> None:
            x, gate = batch[rows], batch[gates]
            x *= op.inner
            if op.kind == "tanh":
                np.tanh(x, out=x)
            elif op.kind == "gelu_tanh":
                np.square(x, out=gate)
                gate *= 0.044715
                gate += 1
                gate *= x
                gate *= (8 / np.pi) ** 0.5
                sigmoid(gate, gate)
            else:
                sigmoid(x, gate)
            if is_gated:
                x *= gate
            x *= op.outer

        lowering.emit(Call(LABEL, run))


class CpuGroupedRMSNorm(CpuOp[GroupedRMSNorm]):
    def __init__(self, op: GroupedRMSNorm, context: Context) -> None:
        super().__init__(op, context)
        self._run = grouped_norm(op, context)

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x = lowering.read(value.inputs[0])
        out = lowering.write(value, x if lowering.dies_at(value.inputs[0], value) else None)
        lowering.emit(Call(LABEL, lambda batch: self._run(batch[x], batch[out])))


OPS: dict[type[Op], type[CpuOp[Any]]] = {
    GroupedRMSNorm: CpuGroupedRMSNorm,
    Multiply: CpuMultiply,
    Reorder: CpuReorder,
    Scale: CpuScale,
    Slice: CpuSlice,
    Unary: CpuUnary,
}
