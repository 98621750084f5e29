"""The element-wise operations (elementwise.cuh)."""

from typing import Any

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.norm.launch import F32, FollowUp
from headrace.backends.cuda.runtime.kernel import CudaKernel, ceil_div, template
from headrace.backends.lowering import Buffer
from headrace.layers.elementwise import GroupedRMSNorm, Multiply, Reorder, Scale, Slice, Unary
from headrace.layers.values import Op, Value

THREADS = 256


def _emit(
    lowering: CudaLowering,
    value: Value,
    function: str = "identity",
    *,
    source: Value | None = None,
    first: int = 0,
    by: Buffer | int = 0,
    by_strides: tuple[int, int] = (0, 0),
    inner: float = 1.0,
    outer: float = 1.0,
) -> None:
    source = source or value.inputs[0]
    x = lowering.read(source, F32)
    out, dtype = lowering.result(value, source if source.width == value.width else None)
    struct = template("Elementwise", f"Function::{function.upper()}", dtype.name)
    kernel = CudaKernel("elementwise.cuh", struct)

    def launch(batch: DeviceBatch) -> None:
        arguments = {
            "input": batch[x] + 4 * first,
            "input_width": source.width,
            "by": by if isinstance(by, int) else batch[by],
            "by_token_stride": by_strides[0],
            "by_column_stride": by_strides[1],
            "inner": inner,
            "outer": outer,
            "output": batch[out],
            "width": value.width,
        }
        grid = batch.tokens, ceil_div(value.width, THREADS), 1
        batch.launcher.launch("element-wise", kernel, grid, arguments)

    lowering.emit(launch)


class DeviceSlice(DeviceOp[Slice]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        (source,), first = value.inputs, self.op.first
        match lowering.readers(value):
            case [Value(op=Unary(kind, inner, outer)) as result] if (
                value not in lowering.trace.outputs and source.width != value.width
            ):
                lowering.fused.add(result)
                _emit(lowering, result, kind, source=source, first=first, inner=inner, outer=outer)
            case _:
                _emit(lowering, value, first=first)


class DeviceReorder(DeviceOp[Reorder]):
    def __init__(self, op: Reorder, context: Context) -> None:
        super().__init__(op, context)
        self._columns = context.arena.floats(op.width(), lambda: op.columns)

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        x, out = lowering.read(value.inputs[0], F32), lowering.write(value, F32)

        def launch(batch: DeviceBatch) -> None:
            arguments = {
                "input": batch[x],
                "input_width": value.inputs[0].width,
                "columns": self._columns,
                "output": batch[out],
                "width": value.width,
            }
            grid = batch.tokens, ceil_div(value.width, THREADS), 1
            batch.launcher.launch("copy", CudaKernel("elementwise.cuh", "Reorder"), grid, arguments)

        lowering.emit(launch)


class DeviceMultiply(DeviceOp[Multiply]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        _emit(lowering, value, by=lowering.read(value.inputs[1], F32), by_strides=(value.width, 1))


class DeviceScale(DeviceOp[Scale]):
    def __init__(self, op: Scale, context: Context) -> None:
        super().__init__(op, context)
        self._weight = context.weights.floats(op.weight) if op.weight else 0

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        op = self.op
        stride = int(op.weight is not None and op.weight.shape != (1,))
        kernel = lowering.open_sum(value.inputs[0])
        if kernel and op.weight and not stride and op.factor == 1:
            kernel.follow_ups.append(FollowUp("SCALE", self._weight))
            return lowering.extend_sum(kernel, value)
        _emit(lowering, value, by=self._weight, by_strides=(0, stride), outer=op.factor)


class DeviceUnary(DeviceOp[Unary]):
    def lower(self, lowering: CudaLowering, value: Value) -> None:
        _emit(lowering, value, self.op.kind, inner=self.op.inner, outer=self.op.outer)


class DeviceGroupedRMSNorm(DeviceOp[GroupedRMSNorm]):
    def __init__(self, op: GroupedRMSNorm, context: Context) -> None:
        super().__init__(op, context)
        self._weights = context.weights.norm(op)

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        op, x = self.op, lowering.read(value.inputs[0], F32)
        out, dtype = lowering.result(value, value.inputs[0])
        kernel = CudaKernel("elementwise.cuh", template("GroupedNorm", op.group, dtype.name))
        stride = op.group if op.spans_groups else 0

        def launch(batch: DeviceBatch) -> None:
            arguments = {
                "input": batch[x],
                "weights": self._weights,
                "weight_stride": stride,
                "epsilon": op.epsilon,
                "output": batch[out],
            }
            grid = batch.tokens, value.width // op.group, 1
            batch.launcher.launch("norm", kernel, grid, arguments)

        lowering.emit(launch)


OPS: dict[type[Op], type[DeviceOp[Any]]] = {
    GroupedRMSNorm: DeviceGroupedRMSNorm,
    Multiply: DeviceMultiply,
    Reorder: DeviceReorder,
    Scale: DeviceScale,
    Slice: DeviceSlice,
    Unary: DeviceUnary,
}
