"""Sparse attention: dense attention's pages, appends and merges, around a gathering kernel."""

import math

from headrace.backends.cuda.batch import ROW, DeviceBatch
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.attention.op import Buffers, DeviceAttention
from headrace.backends.cuda.ops.norm.launch import F32
from headrace.backends.cuda.runtime.kernel import (
    Arguments,
    TritonKernel,
    ceil_div,
    power_of_two_above,
)
from headrace.backends.placement import PAGE_TOKENS
from headrace.layers.sparse import SparseAttention
from headrace.layers.values import Value

TILE_KEYS = 32


class AttentionToBlocks(DeviceAttention):
    def __init__(self, op: SparseAttention, context: Context) -> None:
        super().__init__(op.dense, context)
        self._sparse = op
        self._most_splits = min(
            self._most_splits, power_of_two_above(ceil_div(op.most_tokens, TILE_KEYS))
        )
        self._most_prompt_splits = 0  # each token has a program of its own

    def _weigh(self, batch: DeviceBatch, buffers: Buffers, cache: Arguments, splits: int) -> None:
        op, sparse = self.op, self._sparse
        if batch.chunk and batch.chunk.span.end <= sparse.most_tokens:
            super()._weigh(batch, buffers, cache, splits)
            if not batch.launcher.rehearsing:  # a longer prompt's kernel is compiled now as well
                return
        group = op.heads // op.kv_heads
        constants = {
            "KV_HEADS": op.kv_heads,
            "GROUP": group,
            "DIM": op.head_dim,
            "PADDED_DIM": power_of_two_above(op.head_dim),
            "LOG2_SCALE": op.score_scale * math.log2(math.e),
            "GATE_STRIDE": self._gate_stride,
            "EIGHT_BIT": self._eight_bit,
            "BLOCK": sparse.block,
            "TOP": sparse.indexer.top_blocks,
            "PAGE": PAGE_TOKENS,
            "ROW_FIELDS": ROW.size // 4,
            "QUERIES": max(16, power_of_two_above(group)),
            "KEYS": TILE_KEYS,
            "SPLITS": splits,
            "OVERLAPPED": bool(splits) and batch.launcher.target.overlaps_kernels,
        }
        pages, results = "*i8" if self._eight_bit else "*fp16", "*fp32" if splits else "*fp16"
        types = "*fp16", "*i32", "*i32", pages, "*fp32", "*fp32", "*fp32", results, "*fp32"
        kernel = TritonKernel(
            "sparse.kernels", "attend_to_blocks", types, tuple(constants.items()), 4, 3
        )
        output = batch[buffers.partial or buffers.output]
        arguments = {
            "queries": batch[buffers.queries],
            **{name: cache[name] for name in ("rows", "page_table", "pages", "page_scales")},
            "chosen": batch[buffers.chosen],
            "projected": batch[buffers.projected],
            "output": output,
            "log_masses": batch[buffers.log_masses] or output,
        }
        grid = batch.tokens, op.kv_heads, max(1, splits)
        batch.launcher.launch("attention", kernel, grid, arguments)


class DeviceSparseAttention(DeviceOp[SparseAttention]):
    def __init__(self, op: SparseAttention, context: Context) -> None:
        super().__init__(op, context)
        self._attention = AttentionToBlocks(op, context)

    @staticmethod
    def unsupported(op: SparseAttention) -> str | None:
        return DeviceAttention.unsupported(op.dense)

    def lower(self, lowering: CudaLowering, value: Value) -> None:
        self._attention.lower(lowering, value, lowering.read(value.inputs[1], F32))
