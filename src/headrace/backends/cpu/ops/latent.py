"""Latent attention in its absorbed form: every head attends to the latents themselves."""

from headrace.backends.caches import exported_bytes
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.batch import Batch, Rows
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import FLOAT_BYTES, Later, Scratch
from headrace.backends.cpu.ops.attention import native_rope
from headrace.backends.cpu.ops.stateful import PlainStore
from headrace.backends.placement import PAGE_TOKENS
from headrace.layers.latent import HeadMatrices, LatentAttention
from headrace.layers.ops import Linear
from headrace.layers.values import Value


class CpuLatentAttention(CpuOp[LatentAttention]):
    def __init__(self, op: LatentAttention, context: Context) -> None:
        super().__init__(op, context)
        self._page_bytes = exported_bytes(op.cache, context.capacity)
        store = PlainStore(op.cache, context)
        absorb, expand = self._matrices(op.absorb), self._matrices(op.expand)
        norm = context.weights.norm(op.norm)
        self._kernel = context.memory.later(
            lambda: _kernels.LatentAttention(
                absorb=absorb(),
                expand=expand(),
                norm=norm(),
                rope=native_rope(op.rope),
                score_scale=op.score_scale,
                eight_bit=context.capacity.kv_type == "q8",
                pages=store.memory(),
            )
        )
        segments = min(context.rows, _kernels.SEGMENTED_ROWS) * op.heads * _kernels.MOST_SEGMENTS
        context.memory.scratch(Scratch(partials=segments * (op.cache.rank + 1) * FLOAT_BYTES))

    @staticmethod
    def unsupported(op: LatentAttention) -> str | None:
        rank, rope_dim = op.cache.rank, op.cache.rope_dim
        if (
            max(rank, rope_dim, op.plain_dim) > _kernels.MOST_HEAD_DIM
            or (rank | rope_dim) % _kernels.COLUMN_TILE
        ):
            return f"latents of {rank} with heads of {op.plain_dim} + {rope_dim}"
        return None

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        op, runner = self.op, self.context.memory.runner
        queries, compressed = map(lowering.read, value.inputs)
        width = op.heads * op.cache.width
        absorbed, out = Rows(lowering.buffer(FLOAT_BYTES * width), width), lowering.write(value)

        def run(batch: Batch) -> None:
            rows = map(batch.table, (queries, compressed, absorbed, out))
            self._kernel().run(runner(), batch.native_spans, *rows)

        def nbytes(batch: Batch) -> float:
            tokens = sum(span.end for span in batch.spans)
            return op.dense_bytes + tokens * self._page_bytes / PAGE_TOKENS

        lowering.emit(Call("attention", run, nbytes))

    def _matrices(self, each: HeadMatrices) -> Later[_kernels.HeadMatrices]:
        stored = self.context.weights.linear(Linear(each.weight))
        return lambda: _kernels.HeadMatrices(
            stored(), each.heads, each.rows.start, len(each.rows), each.transposed
        )
