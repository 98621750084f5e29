"""Linear layers and MLPs."""

from collections.abc import Sequence
from itertools import accumulate

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.gemm.launch import DENSE, Gemm, Matrix, Routed, multiply
from headrace.backends.cuda.ops.gemm.tiling import Epilogue
from headrace.backends.cuda.ops.norm.launch import F16, F32
from headrace.backends.lowering import Buffer
from headrace.layers.elementwise import Multiply
from headrace.layers.ops import MLP, Linear, MergedLinear, MoE
from headrace.layers.values import Value


def launch(batch: DeviceBatch, label: str, products: Sequence[Gemm]) -> None:
    stream = batch.slots and batch.slots.stream
    busy = stream.multiprocessors if stream else 0
    multiply(batch.launcher, label, products, batch.tokens, batch.work, busy)


def gate_and_up(
    op: MLP | MoE, gate: Matrix, up: Matrix, inputs: int, output: int, routed: Routed = DENSE
) -> Gemm:
    stride = 2 * gate.form.rows
    return Gemm(gate, inputs, output, stride, "GATE", 1.0, up, routed, activation=op.activation)


def _target(lowering: CudaLowering, value: Value) -> tuple[Buffer, Epilogue, float]:
    if found := lowering.accumulator(value):
        return found[0], "ADD", found[1]
    return lowering.write(value, F32), "STORE", 1.0


class DeviceLinear(DeviceOp[Linear | MergedLinear]):
    def __init__(self, op: Linear | MergedLinear, context: Context) -> None:
        super().__init__(op, context)
        firsts = accumulate((part.width() for part in op.linears), initial=0)
        parts = zip(map(context.weights.matrix, op.linears), firsts, op.linears, strict=False)
        # The smallest first: they are often unquantised, and then their blocks take longest.
        self._parts = sorted(parts, key=lambda part: part[0].form.rows)

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        x, label = lowering.read(value.inputs[0], F16), lowering.label_of(value)
        after_gate = isinstance(value.inputs[0].op, Multiply | Linear)  # as in an adapted MLP
        out, epilogue, scale = _target(lowering, value)

        def run(batch: DeviceBatch) -> None:
            inputs, output, stride = batch[x], batch[out], 4 * value.width
            products = [
                Gemm(
                    matrix,
                    inputs,
                    output + 4 * first,
                    stride,
                    epilogue,
                    scale * part.scale,
                    after_gate=after_gate,
                )
                for matrix, first, part in self._parts
            ]
            launch(batch, label, products)

        lowering.emit(run)


class DeviceMLP(DeviceOp[MLP]):
    def __init__(self, op: MLP, context: Context) -> None:
        super().__init__(op, context)
        self._gate, self._up, self._down = map(context.weights.matrix, op.linears)

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        x, activated = (
            lowering.read(value.inputs[0], F16),
            lowering.buffer(2 * self.op.gate.width()),
        )
        out, epilogue, scale = _target(lowering, value)

        def run(batch: DeviceBatch) -> None:
            gating = gate_and_up(self.op, self._gate, self._up, batch[x], batch[activated])
            launch(batch, "feed-forward: gate and up", [gating])
            down = Gemm(self._down, batch[activated], batch[out], 4 * value.width, epilogue, scale)
            launch(batch, "feed-forward: down", [down._replace(after_gate=True)])

        lowering.emit(run)
