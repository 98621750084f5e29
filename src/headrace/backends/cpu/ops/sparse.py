"""The indexer, and attention to the blocks that it chooses."""

from typing import Any

from headrace.backends.cpu import _kernels
from headrace.backends.cpu.batch import Batch
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import FLOAT_BYTES, Scratch
from headrace.backends.cpu.ops.attention import CpuAttention, native_rope
from headrace.backends.cpu.ops.stateful import PlainStore
from headrace.backends.placement import PAGE_TOKENS
from headrace.layers.sparse import Indexer, SparseAttention
from headrace.layers.values import Op, Value


class CpuIndexer(CpuOp[Indexer]):
    def __init__(self, op: Indexer, context: Context) -> None:
        super().__init__(op, context)
        store = PlainStore(op.cache, context)
        query_norm, key_norm = map(context.weights.norm, (op.query_norm, op.key_norm))
        self._kernel = context.memory.later(
            lambda: _kernels.Indexer(
                heads=op.heads,
                block=op.cache.block,
                top_blocks=op.top_blocks,
                rope=native_rope(op.rope),
                query_norm=query_norm(),
                key_norm=key_norm(),
                pages=store.memory(),
            )
        )
        blocks = (context.capacity.context + PAGE_TOKENS) // op.cache.block
        rows = min(context.rows, _kernels.SEGMENTED_ROWS)
        context.memory.scratch(Scratch(partials=2 * rows * blocks * FLOAT_BYTES))

    @staticmethod
    def unsupported(op: Indexer) -> str | None:
        dim, block = op.cache.head_dim, op.cache.block
        fits = (
            op.heads <= _kernels.MOST_INDEX_HEADS
            and dim <= _kernels.MOST_HEAD_DIM
            and PAGE_TOKENS % block == 0
        )
        if fits and not op.rope.interleaved:
            return None
        return f"an indexer with {op.heads} heads of {dim} and blocks of {block}"

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x, out = lowering.consume(value.inputs[0], value), lowering.write(value)
        runner = self.context.memory.runner

        def run(batch: Batch) -> None:
            self._kernel().run(runner(), batch.native_spans, batch.table(x), batch.table(out))

        lowering.emit(Call("indexer", run))


class CpuSparseAttention(CpuOp[SparseAttention]):
    def __init__(self, op: SparseAttention, context: Context) -> None:
        super().__init__(op, context)
        self._dense = CpuAttention(op.dense, context)

    @staticmethod
    def unsupported(op: SparseAttention) -> str | None:
        return CpuAttention.unsupported(op.dense)

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x, chosen = lowering.consume(value.inputs[0], value), lowering.read(value.inputs[1])
        op, out, runner = self.op, lowering.write(value), self.context.memory.runner

        def run(batch: Batch) -> None:
            kernel, spans = self._dense.kernel(), batch.native_spans
            if all(span.end <= op.most_tokens for span in batch.spans):
                kernel.run(runner(), spans, batch.table(x), batch.table(out))
            else:
                kernel.run_sparse(
                    runner(), spans, batch.table(x), batch.table(chosen), op.block, batch.table(out)
                )

        lowering.emit(Call("attention", run))


OPS: dict[type[Op], type[CpuOp[Any]]] = {Indexer: CpuIndexer, SparseAttention: CpuSparseAttention}
