"""Latent attention in its absorbed form: every head attends to the latents themselves."""

from headrace.arrays import Bytes
from headrace.backends.caches import exported_bytes
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.batch import Batch, Rows
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import COLUMN_TILE, FLOAT_BYTES, Later, Scratch
from headrace.backends.cpu.ops.attention import MOST_HEAD_DIM, MOST_SEGMENTS, SEGMENTED_ROWS
from headrace.backends.cpu.ops.stateful import CpuStore
from headrace.backends.placement import PAGE_TOKENS
from headrace.layers.latent import HeadMatrices, LatentAttention
from headrace.layers.ops import Linear
from headrace.layers.values import Value


class LatentStore(CpuStore):
    """Its pages are laid out as they are exported."""

    def export(self, unit: int) -> Bytes:
        return self.unit(unit).copy()

    def import_(self, unit: int, data: Bytes) -> None:
        self.unit(unit)[:] = data


class CpuLatentAttention(CpuOp[LatentAttention]):
    def __init__(self, op: LatentAttention, context: Context) -> None:
        super().__init__(op, context)
        self._page_bytes = exported_bytes(op.cache, context.capacity)
        store = LatentStore(op.cache, context, self._page_bytes)
        absorb, expand = self._matrices(op.absorb), self._matrices(op.expand)
        norm = context.weights.norm(op.norm)
        self._kernel = context.memory.later(
            lambda: _kernels.LatentAttention(
                absorb=absorb(),
                expand=expand(),
                norm=norm(),
                frequencies=op.rope.frequencies,
                interleaved=op.rope.interleaved,
                rope_gain=op.rope.gain,
                score_scale=op.score_scale,
                eight_bit=context.capacity.kv_type == "q8",
                pages=store.memory(),
            )
        )
        segments = min(context.rows, SEGMENTED_ROWS) * op.heads * MOST_SEGMENTS
        context.memory.scratch(Scratch(partials=segments * (op.cache.rank + 1) * FLOAT_BYTES))

    @staticmethod
    def unsupported(op: LatentAttention) -> str | None:
        rank, rope_dim = op.cache.rank, op.cache.rope_dim
        if max(rank, rope_dim, op.plain_dim) > MOST_HEAD_DIM or (rank | rope_dim) % COLUMN_TILE:
            return f"latents of {rank} with heads of {op.plain_dim} + {rope_dim}"
        return None

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        op, runner = self.op, self.context.memory.runner
        queries, compressed = map(lowering.read, value.inputs)
        width = op.heads * op.cache.width
        absorbed, out = Rows(lowering.buffer(FLOAT_BYTES * width), width), lowering.write(value)

        def run(batch: Batch) -> None:
            rows = batch[queries], batch[compressed], batch[absorbed], batch[out]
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
