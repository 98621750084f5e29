"""Attention, and its pages as native/kernels/attention.cpp lays them out."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes
from headrace.backends.caches import RING_SPARE_TOKENS, as_bytes, page_dtype, ring_pages
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.batch import Batch
from headrace.backends.cpu.lowering import Call, Context, CpuLowering, CpuOp
from headrace.backends.cpu.memory import FLOAT_BYTES, Scratch, round_up
from headrace.backends.cpu.ops.stateful import CpuStore, run_in_parts
from headrace.backends.placement import PAGE_TOKENS
from headrace.layers.caches import Full, Window
from headrace.layers.ops import Attention, RoPE
from headrace.layers.values import Value


def native_rope(rope: RoPE) -> _kernels.RoPE:
    return _kernels.RoPE(rope.frequencies, rope.interleaved, rope.gain, rope.axes)


class KVStore(CpuStore):
    def __init__(self, cache: Full | Window, context: Context) -> None:
        kv_type, self._cache = context.capacity.kv_type, cache
        code, padded = (
            "i1" if kv_type == "q8" else "<f2",
            round_up(cache.head_dim, _kernels.COLUMN_TILE),
        )
        fields = [
            ("keys", code, (cache.head_dim, PAGE_TOKENS)),
            ("values", code, (PAGE_TOKENS, padded)),
            *([("scales", "<f4", (2, PAGE_TOKENS))] if kv_type == "q8" else []),
        ]
        self._head, self._exported = np.dtype(fields), page_dtype(cache, kv_type)
        self.page_bytes = cache.kv_heads * self._head.itemsize
        self.ring = ring_pages(cache, context.capacity)
        super().__init__(cache, context, self.page_bytes * (self.ring or 1))

    def export(self, unit: int) -> Bytes:
        pages = np.empty(self.ring or 1, self._exported)
        for own, exported in self._views(unit, pages):
            exported[:] = own
        return as_bytes(pages)

    def import_(self, unit: int, data: Bytes) -> None:
        for own, exported in self._views(unit, data.view(self._exported)):
            own[:] = exported

    def _views(self, unit: int, pages: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        heads = self.unit(unit).view(self._head).reshape(-1, self._cache.kv_heads)
        views = [
            (heads["keys"].swapaxes(2, 3), pages["codes"][:, 0]),
            (heads["values"][..., : self._cache.head_dim], pages["codes"][:, 1]),
        ]
        if "scales" in (self._head.names or ()):
            views.append((heads["scales"].swapaxes(1, 2), pages["scales"]))
        return views


class CpuAttention(CpuOp[Attention]):
    def __init__(self, op: Attention, context: Context) -> None:
        super().__init__(op, context)
        store = context.stores.get(op.cache) or KVStore(op.cache, context)
        assert isinstance(store, KVStore)
        self._store = store
        sinks = context.memory.floats(op.sinks) if op.sinks else lambda: np.empty(0)
        query_norm, key_norm = map(context.weights.optional_norm, (op.query_norm, op.key_norm))
        self.kernel = context.memory.later(
            lambda: _kernels.Attention(
                heads=op.heads,
                kv_heads=op.kv_heads,
                head_dim=op.head_dim,
                score_scale=op.score_scale,
                rope=native_rope(op.rope),
                query_norm=query_norm(),
                key_norm=key_norm(),
                gated=op.gated,
                window=op.window,
                ring_pages=store.ring,
                normalises_values=op.normalises_values,
                sinks=sinks().tolist(),
                appends=op.appends,
                eight_bit=context.capacity.kv_type == "q8",
                pages=store.memory(),
            )
        )
        partial = (round_up(op.head_dim, _kernels.COLUMN_TILE) + 2) * FLOAT_BYTES
        segments = min(context.rows, _kernels.SEGMENTED_ROWS) * op.heads * _kernels.MOST_SEGMENTS
        context.memory.scratch(Scratch(partials=segments * partial))

    @staticmethod
    def unsupported(op: Attention) -> str | None:
        return f"attention heads of {op.head_dim}" if op.head_dim > _kernels.MOST_HEAD_DIM else None

    def lower(self, lowering: CpuLowering, value: Value) -> None:
        x, out = lowering.consume(value.inputs[0], value), lowering.write(value)
        runner, window = self.context.memory.runner, self.op.window
        longest = max(RING_SPARE_TOKENS, self.context.capacity.step_rows)

        def run(batch: Batch) -> None:
            attend = partial(self.kernel().run, runner())
            if self._store.ring:
                run_in_parts(attend, self._store, batch, (x, out), longest)
            else:
                attend(batch.native_spans, batch.table(x), batch.table(out))

        def nbytes(batch: Batch) -> float:
            tokens = sum(min(span.end, window or span.end) for span in batch.spans)
            return tokens * self._store.page_bytes / PAGE_TOKENS

        lowering.emit(Call("attention", run, nbytes))
