"""The operations on single rows."""

from itertools import accumulate
from typing import Literal

from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.norm.launch import F32, DType, FollowUp, SumAndNorm, copy_rows
from headrace.backends.lowering import Buffer
from headrace.layers.ops import Concat, Embedding, RMSNorm
from headrace.layers.values import Add, Value


class DeviceEmbedding(DeviceOp[Embedding]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        """Its rows are among the program's inputs."""


class DeviceAdd(DeviceOp[Add]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        if self.op.scale == 1 and self._is_own_norm(lowering, value.inputs[1]):
            return self._add_norm(lowering, value)
        residual, addend = (lowering.read(each, F32) for each in value.inputs)
        in_place = lowering.dies_at(value.inputs[0], value)
        total = lowering.write(value, F32, residual if in_place else None)
        lowering.emit_sum(SumAndNorm(value.width, residual, total, addend, self.op.scale), value)

    def _add_norm(self, lowering: CudaLowering, value: Value) -> None:
        """The norm is never stored, and nor is its input if that is the latest kernel's sum."""
        residual, norm = value.inputs
        (source,), addition = norm.inputs, FollowUp("ADD")
        if self._is_own_norm(lowering, residual):
            addition, (residual,) = self._with_weights("ADD_NORMALISED", residual), residual.inputs
        row, x = lowering.read(residual, F32), lowering.read(source, F32)
        total = row if lowering.dies_at(residual, value) else None
        if kernel := lowering.open_sum(source):
            lowering.extend_sum(kernel, value, total)
        else:
            kernel = SumAndNorm(value.width, None, lowering.write(value, F32, total), x)
            lowering.emit_sum(kernel, value)
        kernel.follow_ups += self._with_weights("NORMALISE", norm), addition._replace(row=row)

    @staticmethod
    def _is_own_norm(lowering: CudaLowering, value: Value) -> bool:
        is_norm = isinstance(value.op, RMSNorm) and value in lowering.on_demand
        return is_norm and lowering.has_one_reader(value)

    def _with_weights(self, kind: Literal["NORMALISE", "ADD_NORMALISED"], norm: Value) -> FollowUp:
        assert isinstance(norm.op, RMSNorm)
        return FollowUp(kind, self.context.weights.norm(norm.op), norm.op.epsilon)


class DeviceConcat(DeviceOp[Concat]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        def make(dtype: DType) -> Buffer:
            parts = [lowering.read(part, dtype) for part in value.inputs]
            whole = lowering.buffer(dtype.size * value.width)
            widths = [part.width for part in value.inputs]
            for part, width, end in zip(parts, widths, accumulate(widths), strict=True):
                lowering.emit_ahead(
                    copy_rows(part, dtype, width, whole, dtype, value.width, end - width)
                )
            return whole

        lowering.on_demand[value] = make


class DeviceRMSNorm(DeviceOp[RMSNorm]):
    def __init__(self, op: RMSNorm, context: Context) -> None:
        super().__init__(op, context)
        context.weights.norm(op)

    @staticmethod
    def unsupported(op: RMSNorm) -> str | None:
        return f"a norm over {op.width()} values" if op.width() % 4 else None

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        lowering.on_demand[value] = lambda dtype: lowering.normalised(
            value.inputs[0], self.op, dtype
        )
