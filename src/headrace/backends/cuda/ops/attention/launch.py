"""One attention block on the device: its pages, and the kernels that use them."""

import math

import numpy as np

from headrace.backends.blocks import Attention
from headrace.backends.cuda.batch import ROW_FIELDS, DeviceBatch
from headrace.backends.cuda.runtime.arena import Arena, aligned
from headrace.backends.cuda.runtime.kernel import (
    CudaKernel,
    Target,
    TritonKernel,
    ceil_div,
    power_of_two_above,
    template,
)
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.scratch import attention_splits, projected_width
from headrace.backends.cuda.weights import Weights
from headrace.backends.placement import PAGE_TOKENS, Capacity
from headrace.errors import ModelError

PREPARE_WARPS = 4


def page_bytes(block: Attention, capacity: Capacity) -> tuple[int, int]:
    """Of one page's keys and values, and of their scales."""
    entries = 2 * block.kv_heads * PAGE_TOKENS
    if capacity.kv_type == "q8":
        return entries * block.head_dim, entries * 4
    return entries * block.head_dim * 2, 0


def kv_bytes(block: Attention, capacity: Capacity) -> int:
    return sum(aligned(capacity.pages * nbytes) for nbytes in page_bytes(block, capacity))


def table_bytes(block: Attention) -> int:
    return aligned(4 * len(block.rotary.frequencies))


class DeviceAttention:
    def __init__(
        self,
        launcher: Launcher,
        arena: Arena,
        weights: Weights,
        block: Attention,
        capacity: Capacity,
    ) -> None:
        if block.head_dim % 32:
            raise ModelError(
                f"the GPU has no kernel for attention heads of {block.head_dim} dimensions; "
                "use --device cpu"
            )
        self._launcher = launcher
        self._block = block
        self._eight_bit = capacity.kv_type == "q8"
        self._page_bytes = page_bytes(block, capacity)
        self._pages = [arena.take(capacity.pages * nbytes) for nbytes in self._page_bytes]
        self._most_splits = power_of_two_above(ceil_div(capacity.context, PAGE_TOKENS))
        self._gate_stride = projected_width(block) * block.gated
        norm = block.query_norm or block.key_norm
        self._tables = (
            weights.norms[block.query_norm],
            weights.norms[block.key_norm],
            float(norm.epsilon if norm else 0),
            arena.put(np.array(block.rotary.frequencies, np.float32)),
        )
        shape = block.heads, block.kv_heads, block.head_dim, len(block.rotary.frequencies)
        kinds = block.rotary.interleaved, block.gated, self._eight_bit
        self._prepare = CudaKernel("attention.cuh", template("PrepareAttention", *shape, *kinds))

    def attend(self, batch: DeviceBatch) -> int:
        block, buffers, launch = self._block, batch.buffers(self._block), self._launcher.launch
        projected, queries, mixed = buffers["projected"], buffers["queries"], buffers["mixed"]
        launch(
            "attention: rotate and append",
            self._prepare,
            (batch.tokens, ceil_div(block.heads + 2 * block.kv_heads, PREPARE_WARPS), 1),
            (projected, batch.rows, batch.page_table, *self._tables, queries, *self._pages),
        )
        splits = min(attention_splits(block, batch.tokens), self._most_splits) * batch.is_step
        flash, pairs = self._flash(splits, self._launcher.target)
        programs = ceil_div(batch.tokens * block.heads // block.kv_heads, pairs)
        output, log_masses = buffers["partial"] if splits else mixed, buffers["log_masses"]
        inputs = queries, *self._pages, batch.rows, batch.page_table, projected
        grid = block.kv_heads, programs, max(1, splits)
        launch("attention", flash, grid, (*inputs, output, log_masses, batch.tokens))
        if splits:
            merge = template(
                "MergeAttention", block.heads, block.head_dim, splits, self._gate_stride
            )
            launch(
                "attention: merge",
                CudaKernel("attention.cuh", merge),
                (batch.tokens * block.heads, block.head_dim // 32, 1),
                (output, log_masses, projected, mixed),
            )
        return mixed

    def copy_page(self, source: int, target: int) -> None:
        for first, nbytes in zip(self._pages, self._page_bytes, strict=True):
            if nbytes:
                self._launcher.device.copy(first + target * nbytes, first + source * nbytes, nbytes)

    def _flash(self, splits: int, target: Target) -> tuple[TritonKernel, int]:
        """The kernel, and how many (token, head) pairs each of its programs takes."""
        block = self._block
        group, padded = block.heads // block.kv_heads, power_of_two_above(block.head_dim)
        # A prompt's program holds its queries and two stages of keys and values in shared memory.
        roomy = 2 * padded * (128 + 4 * PAGE_TOKENS) <= target.shared_bytes
        queries = max(16, power_of_two_above(group)) if splits else 128 if roomy else 64
        constants = {
            "KV_HEADS": block.kv_heads,
            "GROUP": group,
            "DIM": block.head_dim,
            "PADDED_DIM": padded,
            "LOG2_SCALE": block.score_scale * math.log2(math.e),
            "GATE_STRIDE": self._gate_stride,
            "EIGHT_BIT": self._eight_bit,
            "PAGE": PAGE_TOKENS,
            "ROW_FIELDS": len(ROW_FIELDS),
            "QUERIES": queries,
            "KEYS": PAGE_TOKENS if roomy else PAGE_TOKENS // 2,
            "SPLITS": splits,
            "OVERLAPPED": bool(splits) and target.overlaps_kernels,
        }
        pages, output = "*i8" if self._eight_bit else "*fp16", "*fp32" if splits else "*fp16"
        types = "*fp16", pages, "*fp32", "*i32", "*i32", "*fp32", output, "*fp32", "i32"
        warps = 8 if queries == 128 else 4
        kernel = TritonKernel(
            "attention.flash", "flash_attention", types, tuple(constants.items()), warps, 3
        )
        return kernel, group if splits else queries
