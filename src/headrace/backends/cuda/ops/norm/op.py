"""The operations on single rows."""

from itertools import accumulate

from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.norm.launch import F32, DType, SumAndNorm, copy_rows
from headrace.backends.lowering import Buffer
from headrace.layers.ops import Concat, Embedding, RMSNorm
from headrace.layers.values import Add, Value


class DeviceEmbedding(DeviceOp[Embedding]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        """Its rows are among the program's inputs."""


class DeviceAdd(DeviceOp[Add]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        residual, addend = (lowering.read(each, F32) for each in value.inputs)
        in_place = lowering.dies_at(value.inputs[0], value)
        total = lowering.write(value, F32, residual if in_place else None)
        lowering.emit_sum(SumAndNorm(value.width, residual, total, addend, self.op.scale), value)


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
