"""The cheap operations, where no product takes them in."""

import numpy as np

from headrace.backends.cpu.batch import Batch
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.layers.ops import Concat, Embedding, RMSNorm
from headrace.layers.values import Add, Value

LABEL = "norms and sums"


class CpuEmbedding(CpuOp[Embedding]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        """Its rows are among the program's inputs."""


class CpuAdd(CpuOp[Add]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x, scale = lowering.read(value.inputs[1]), self.op.scale
        total = lowering.write(value, lowering.consume(value.inputs[0], value))
        runner = self.context.memory.runner
        lowering.emit(
            Call(LABEL, lambda batch: runner().add(batch.table(x), scale, batch.table(total)))
        )


class CpuConcat(CpuOp[Concat]):
    def lower(self, lowering: CpuLowering, value: Value) -> None:
        def make() -> None:
            parts, whole = [*map(lowering.read, value.inputs)], lowering.write(value)

            def run(batch: Batch) -> None:
                np.concatenate([batch[part] for part in parts], axis=1, out=batch[whole])

            lowering.emit_ahead(Call(LABEL, run))

        lowering.on_demand[value] = make


class CpuRMSNorm(CpuOp[RMSNorm]):
    def __init__(self, op: RMSNorm, context: Context) -> None:
        super().__init__(op, context)
        self._norm = context.weights.norm(op)

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        runner, norm = self.context.memory.runner, self._norm

        def make() -> None:
            x, out = lowering.read(value.inputs[0]), lowering.write(value)
            lowering.emit_ahead(
                Call(
                    LABEL,
                    lambda batch: runner().normalise(batch.table(x), norm(), batch.table(out)),
                )
            )

        lowering.on_demand[value] = make
