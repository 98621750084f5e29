"""Products with dense matrices."""

from headrace.backends.cpu.batch import Batch
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import Scratch, input_bytes, unit_scratch
from headrace.layers.ops import MLP, Linear, MergedLinear
from headrace.layers.values import Value


class CpuLinear(CpuOp[Linear | MergedLinear]):
    def __init__(self, op: Linear | MergedLinear, context: Context) -> None:
        super().__init__(op, context)
        parts = [context.weights.linear(part) for part in op.linears]
        self._matrices = context.memory.later(lambda: [part() for part in parts])
        columns = op.linears[0].weight.shape[1]
        context.memory.scratch(Scratch(inputs=input_bytes(context.rows, columns)))

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        runner, matrices = self.context.memory.runner, self._matrices
        x, norm = lowering.read_for_product(value.inputs[0])
        out, scale, accumulates = lowering.target(value)

        def run(batch: Batch) -> None:
            runner().project(
                batch.table(x), norm(), matrices(), batch.table(out), scale, accumulates
            )

        lowering.emit(Call(lowering.label_of(value), run, lambda batch: self.op.dense_bytes))


class CpuMLP(CpuOp[MLP]):
    def __init__(self, op: MLP, context: Context) -> None:
        super().__init__(op, context)
        self._unit = context.memory.later(context.weights.mlp(op))
        width, columns = op.gate.weight.shape
        scratch = unit_scratch(width, context.rows)
        context.memory.scratch(scratch._replace(inputs=input_bytes(context.rows, columns)))

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        runner, unit = self.context.memory.runner, self._unit
        x, norm = lowering.read_for_product(value.inputs[0])
        out, scale, accumulates = lowering.target(value)

        def run(batch: Batch) -> None:
            runner().mlp(batch.table(x), norm(), unit(), batch.table(out), scale, accumulates)

        lowering.emit(Call("feed-forward", run, lambda batch: self.op.dense_bytes))
