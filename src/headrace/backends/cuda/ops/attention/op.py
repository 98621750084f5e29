"""Attention: rotating and appending the new keys, flash attention, and merging its splits."""

import math
from typing import NamedTuple

import numpy as np

from headrace.backends.cuda.batch import ROW, DeviceBatch
from headrace.backends.cuda.lowering import Context, CudaLowering, DeviceOp
from headrace.backends.cuda.ops.attention.pages import DevicePages, Ring
from headrace.backends.cuda.ops.norm.launch import F16, F32
from headrace.backends.cuda.runtime.kernel import (
    Arguments,
    CudaKernel,
    TritonKernel,
    ceil_div,
    power_of_two_above,
    template,
)
from headrace.backends.lowering import Buffer
from headrace.backends.placement import PAGE_TOKENS
from headrace.layers.ops import Attention
from headrace.layers.values import Value

PREPARE_WARPS = 4
MOST_PAIRS = 128  # of a token and a head, in one of a prompt's programs
# A short chunk after a long history is split too, into one program for each multiprocessor.
MOST_PROMPT_SPLITS, MOST_SPLIT_PROGRAMS, LEAST_SPLIT_KEYS = 16, 132, 1024


class Buffers(NamedTuple):
    projected: Buffer
    queries: Buffer
    output: Buffer
    chosen: Buffer | None  # the blocks of sparse attention
    partial: Buffer | None = None  # these two where keys may be split
    log_masses: Buffer | None = None
    staged_codes: Buffer | None = None  # these two in a prompt, for a window
    staged_scales: Buffer | None = None


class Tile(NamedTuple):
    """One of flash attention's programs."""

    taken: int  # (token, head) pairs
    queries: int  # rows, which hold those
    keys: int
    warps: int


class DeviceAttention(DeviceOp[Attention]):
    def __init__(self, op: Attention, context: Context) -> None:
        super().__init__(op, context)
        capacity, frequencies = context.capacity, op.rope.frequencies
        pages = context.stores.get(op.cache) or DevicePages(op.cache, context)
        assert isinstance(pages, DevicePages)
        self._pages = context.stores[op.cache] = pages
        self._appended_heads = op.kv_heads * op.appends
        self._sinks = context.weights.floats(op.sinks) if op.sinks else 0
        self._eight_bit = capacity.kv_type == "q8"
        self._staged_pages = self._pages.ring + ceil_div(capacity.chunk, PAGE_TOKENS) + 1
        # A window seldom starts where a page does.
        seen = min(capacity.context, op.window + PAGE_TOKENS if op.window else capacity.context)
        self._most_splits = power_of_two_above(ceil_div(seen, PAGE_TOKENS))
        self._most_prompt_splits = min(MOST_PROMPT_SPLITS, seen // LEAST_SPLIT_KEYS)
        self._gate_stride = 2 * (op.heads + self._appended_heads) * op.head_dim * op.gated
        norm = op.query_norm or op.key_norm
        self._tables = {
            "query_norm": context.weights.norm(op.query_norm),
            "key_norm": context.weights.norm(op.key_norm),
            "epsilon": norm.epsilon if norm else 0,
            "frequencies": context.arena.floats(len(frequencies), lambda: np.array(frequencies)),
            "rope_gain": op.rope.gain,
        }
        shape = op.heads, self._appended_heads, op.head_dim, len(frequencies)
        kinds = op.rope.interleaved, op.gated, self._eight_bit, bool(self._pages.ring)
        prepare = template(
            "PrepareAttention", *shape, *kinds, op.normalises_values, *op.rope.sections
        )
        self._prepare = CudaKernel("attention.cuh", prepare)

    @staticmethod
    def unsupported(op: Attention) -> str | None:
        return f"attention heads of {op.head_dim} dimensions" if op.head_dim % 32 else None

    def lower(self, lowering: CudaLowering, value: Value, chosen: Buffer | None = None) -> None:
        op, pages, scratch = self.op, self._pages, lowering.buffer
        projected = lowering.read(value.inputs[0], F32)
        buffers = Buffers(projected, scratch(2 * value.width), lowering.write(value, F16), chosen)
        if parts := self._most_parts(is_step=lowering.is_step):
            buffers = buffers._replace(
                partial=scratch(fixed_bytes=4 * parts * op.head_dim),
                log_masses=scratch(fixed_bytes=4 * parts),
            )
        if pages.ring and not lowering.is_step:
            buffers = buffers._replace(
                staged_codes=scratch(fixed_bytes=self._staged_pages * pages.code_bytes),
                staged_scales=scratch(fixed_bytes=self._staged_pages * pages.scale_bytes),
            )
        lowering.emit(lambda batch: self._run(batch, buffers))

    def _run(self, batch: DeviceBatch, buffers: Buffers) -> None:
        pages = self._pages
        if not (batch.chunk and pages.ring):
            return self._attend(
                batch, buffers, Ring(pages.codes, pages.scales, pages.ring), pages.ring
            )
        # A chunk would overwrite what its first tokens still see, so it works in a longer ring.
        span, own = batch.chunk.span, pages.ring_of(batch.chunk.span.state)
        staged = Ring(batch[buffers.staged_codes], batch[buffers.staged_scales], self._staged_pages)
        pages.copy_pages(batch.launcher, own, staged, ceil_div(span.start, PAGE_TOKENS))
        self._attend(batch, buffers, staged, slot_pages=0)
        for end, slot in (*span.snapshots, (span.end, span.state)):
            pages.copy_pages(
                batch.launcher, staged, pages.ring_of(slot), ceil_div(end, PAGE_TOKENS)
            )

    def _attend(self, batch: DeviceBatch, buffers: Buffers, pool: Ring, slot_pages: int) -> None:
        op, launch = self.op, batch.launcher.launch
        projected, queries = batch[buffers.projected], batch[buffers.queries]
        cache = {
            "rows": batch.rows,
            "page_table": batch.page_table,
            "pages": pool.codes,
            "page_scales": pool.scales,
            "ring_pages": pool.pages,
            "slot_pages": slot_pages,
        }
        launch(
            "attention: rotate and append",
            self._prepare,
            (batch.tokens, ceil_div(op.heads + 2 * self._appended_heads, PREPARE_WARPS), 1),
            {"projected": projected, **self._tables, "queries": queries, **cache},
        )
        splits = self._step_splits(batch.tokens) if batch.is_step else self._prompt_splits(batch)
        self._weigh(batch, buffers, cache, splits)
        if splits:
            most = splits if batch.is_step else MOST_PROMPT_SPLITS
            merge = template("MergeAttention", op.heads, op.head_dim, most, self._gate_stride)
            launch(
                "attention: merge",
                CudaKernel("attention.cuh", merge),
                (batch.tokens * op.heads, op.head_dim // 32, 1),
                {
                    "partial": batch[buffers.partial],
                    "log_masses": batch[buffers.log_masses],
                    "splits": splits,
                    "projected": projected,
                    "output": batch[buffers.output],
                    "output_stride": op.head_dim,
                },
            )

    def _weigh(self, batch: DeviceBatch, buffers: Buffers, cache: Arguments, splits: int) -> None:
        op, launch = self.op, batch.launcher.launch
        projected, queries = batch[buffers.projected], batch[buffers.queries]
        output = batch[buffers.partial if splits else buffers.output]
        log_masses = batch[buffers.log_masses]
        results = {"output": output, "log_masses": log_masses or output, "tokens": batch.tokens}
        grid = op.kv_heads, self._programs_per_key_head(batch), max(1, splits)
        launch(
            "attention",
            self._flash(batch, split=bool(splits)),
            grid,
            {"queries": queries, **cache, "projected": projected, "sinks": self._sinks, **results},
        )

    def _step_splits(self, rows: int) -> int:
        """Into how many parts a step cuts each token's keys, to give a large GPU enough blocks."""
        wanted = max(8, min(64, 256 // power_of_two_above(rows * self.op.kv_heads)))
        return min(wanted, self._most_splits)

    def _prompt_splits(self, batch: DeviceBatch) -> int:
        assert batch.chunk
        if (most := min(self._most_prompt_splits, batch.chunk.span.end // LEAST_SPLIT_KEYS)) < 2:
            return 0
        programs = self.op.kv_heads * self._programs_per_key_head(batch)
        room = min(batch.launcher.target.multiprocessors, MOST_SPLIT_PROGRAMS) // programs
        return min(most, room) if room > 1 else 0

    def _most_parts(self, *, is_step: bool) -> int:
        """Each is one split of one head of one token."""
        heads, capacity = self.op.heads, self.context.capacity
        if is_step:
            return heads * max(n * self._step_splits(n) for n in range(1, capacity.step_rows + 1))
        if self._most_prompt_splits < 2:
            return 0
        return min(
            heads * capacity.chunk * self._most_prompt_splits, MOST_SPLIT_PROGRAMS * MOST_PAIRS
        )

    def _programs_per_key_head(self, batch: DeviceBatch) -> int:
        return ceil_div(batch.tokens * self.op.heads // self.op.kv_heads, self._tile(batch).taken)

    def _tile(self, batch: DeviceBatch) -> Tile:
        op, target = self.op, batch.launcher.target
        group, padded = op.heads // op.kv_heads, power_of_two_above(op.head_dim)
        # A prompt's program holds its queries and two stages of keys and values in shared memory.
        roomy = 2 * padded * (MOST_PAIRS + 4 * PAGE_TOKENS) <= target.shared_bytes
        queries, keys, warps = (MOST_PAIRS, PAGE_TOKENS, 8) if roomy else (64, PAGE_TOKENS // 2, 4)
        if padded > 256:  # the sums of more queries would not fit the registers
            roomy = 2 * padded * (64 + 4 * 32) <= target.shared_bytes
            queries, keys, warps = (
                64 if roomy and not self._eight_bit else 32,
                32 if roomy else 16,
                8,
            )
        if batch.is_step:
            queries = max(16, power_of_two_above(group))
            return Tile(group, queries, keys, 8 if queries == 128 else 4)
        return Tile(queries, queries, keys, warps)

    def _flash(self, batch: DeviceBatch, *, split: bool) -> TritonKernel:
        op, target, tile = self.op, batch.launcher.target, self._tile(batch)
        padded = power_of_two_above(op.head_dim)
        spills = padded > 256 or self._eight_bit or not target.is_roomy  # with a second loop
        constants = {
            "KV_HEADS": op.kv_heads,
            "GROUP": op.heads // op.kv_heads,
            "DIM": op.head_dim,
            "PADDED_DIM": padded,
            "LOG2_SCALE": op.score_scale * math.log2(math.e),
            "GATE_STRIDE": self._gate_stride,
            "EIGHT_BIT": self._eight_bit,
            "WINDOW": op.window,
            "RING": bool(self._pages.ring),
            "SINKS": bool(op.sinks),
            "PAGE": PAGE_TOKENS,
            "ROW_FIELDS": ROW.size // 4,
            "QUERIES": tile.queries,
            "TAKEN": tile.taken,
            "KEYS": tile.keys,
            "SPLIT": split,
            "MASKS_ALL": split or bool(op.window) or spills,
            "OVERLAPPED": batch.is_step and target.overlaps_kernels,
        }
        pages, output = "*i8" if self._eight_bit else "*fp16", "*fp32" if split else "*fp16"
        cache = "*i32", "*i32", pages, "*fp32", "i32", "i32"
        types = "*fp16", *cache, "*fp32", "*fp32", output, "*fp32", "i32"
        return TritonKernel(
            "attention.flash", "flash_attention", types, tuple(constants.items()), tile.warps, 3
        )
