"""The indexer: appending its keys, scoring the finished blocks, and choosing among them."""

import numpy as np

from headrace.backends.cuda.batch import ROW, DeviceBatch
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.attention.op import PREPARE_WARPS
from headrace.backends.cuda.ops.norm.launch import F32
from headrace.backends.cuda.runtime.kernel import (
    CudaKernel,
    TritonKernel,
    ceil_div,
    power_of_two_above,
    round_up,
    template,
)
from headrace.backends.cuda.stores import plain_store
from headrace.backends.placement import PAGE_TOKENS
from headrace.layers.sparse import Indexer
from headrace.layers.values import Value

SCORED_ROWS = 256  # of a prompt at a time, since each has a score for every block
TILE_KEYS, PROMPT_PAIRS = 64, 64
PROMPT_SHARES, STEP_SHARES = 32, 128  # among how many programs a token's blocks are shared
MOST_HEAD_DIM = 256


class DeviceIndexer(DeviceOp[Indexer]):
    def __init__(self, op: Indexer, context: Context) -> None:
        super().__init__(op, context)
        self._pages, frequencies = plain_store(op.cache, context), op.rope.frequencies
        self._stride = round_up(ceil_div(context.capacity.context, op.cache.block), TILE_KEYS)
        self._tables = {
            "query_norm": context.weights.norm(op.query_norm),
            "key_norm": context.weights.norm(op.key_norm),
            "epsilon": op.key_norm.epsilon,
            "frequencies": context.arena.floats(len(frequencies), lambda: np.array(frequencies)),
            "rope_gain": op.rope.gain,
        }
        shape = op.heads, op.cache.head_dim, len(frequencies), op.cache.block, *op.rope.sections
        self._prepare = CudaKernel("indexer.cuh", template("PrepareIndex", *shape))
        choose = template("ChooseBlocks", op.top_blocks, op.cache.block)
        self._choose = CudaKernel("indexer.cuh", choose)

    @staticmethod
    def unsupported(op: Indexer) -> str | None:
        dim, block = op.cache.head_dim, op.cache.block
        fits = op.heads <= PROMPT_PAIRS and dim <= MOST_HEAD_DIM and not op.rope.interleaved
        if fits and dim % 32 == PAGE_TOKENS % block == 0:
            return None
        return f"an indexer with {op.heads} heads of {dim} and blocks of {block}"

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        op, capacity, query_bytes = self.op, self.context.capacity, self._query_bytes()
        x, out = lowering.read(value.inputs[0], F32), lowering.write(value, F32)
        at_once = capacity.step_rows if lowering.is_step else min(SCORED_ROWS, capacity.chunk)
        queries = lowering.buffer(query_bytes)
        scores = lowering.buffer(fixed_bytes=4 * at_once * self._stride)

        def run(batch: DeviceBatch) -> None:
            arguments = {
                "projected": batch[x],
                **self._tables,
                "queries": batch[queries],
                "rows": batch.rows,
                "page_table": batch.page_table,
                "pages": self._pages.address(),
            }
            grid = batch.tokens, ceil_div(op.heads + 1, PREPARE_WARPS), 1
            batch.launcher.launch("indexer: append", self._prepare, grid, arguments)
            for first in range(0, batch.tokens, at_once):
                tokens = range(first, min(first + at_once, batch.tokens))
                self._choose_for(batch, tokens, batch[queries], batch[scores], batch[out])

        lowering.emit(run)

    def _query_bytes(self) -> int:
        return 2 * self.op.heads * self.op.cache.head_dim

    def _choose_for(
        self, batch: DeviceBatch, tokens: range, queries: int, scores: int, chosen: int
    ) -> None:
        op, launch, rows = self.op, batch.launcher.launch, batch.rows + tokens.start * ROW.size
        heads = power_of_two_above(max(op.heads, 16) if batch.is_step else op.heads)
        together = 1 if batch.is_step else PROMPT_PAIRS // heads
        constants = {
            "HEADS": op.heads,
            "PADDED_HEADS": heads,
            "DIM": op.cache.head_dim,
            "PADDED_DIM": power_of_two_above(op.cache.head_dim),
            "BLOCK": op.cache.block,
            "TOP": op.top_blocks,
            "PAGE": PAGE_TOKENS,
            "ROW_FIELDS": ROW.size // 4,
            "TOKENS": together,
            "KEYS": TILE_KEYS,
            "OVERLAPPED": batch.is_step and batch.launcher.target.overlaps_kernels,
        }
        types = "*fp16", "*i32", "*i32", "*fp16", "*fp32", "i32", "i32"
        score = TritonKernel(
            "sparse.kernels", "score_blocks", types, tuple(constants.items()), 4, 2
        )
        arguments = {
            "queries": queries + tokens.start * self._query_bytes(),
            "rows": rows,
            "page_table": batch.page_table,
            "pages": self._pages.address(),
            "scores": scores,
            "stride": self._stride,
            "tokens": len(tokens),
        }
        shares = min(STEP_SHARES if batch.is_step else PROMPT_SHARES, self._stride // TILE_KEYS)
        launch("indexer: score", score, (ceil_div(len(tokens), together), shares, 1), arguments)
        chosen += 4 * tokens.start * op.width()
        arguments = {"scores": scores, "stride": self._stride, "rows": rows, "chosen": chosen}
        launch("indexer: choose", self._choose, (len(tokens), 1, 1), arguments)
