"""Caches kept in their exported layout."""

import numpy as np

from headrace.arrays import Bytes, Floats, Ints
from headrace.backends.caches import exported_bytes, page_dtype, ring_pages, units
from headrace.backends.placement import PAGE_TOKENS, Capacity
from headrace.backends.protocol import Span
from headrace.backends.reference import maths
from headrace.layers.caches import CacheSpec, Full, Window


class ReferenceStore:
    """Every float starts as NaN, so that reading one before writing it shows."""

    def __init__(self, cache: CacheSpec, capacity: Capacity) -> None:
        shape = units(cache, capacity), exported_bytes(cache, capacity)
        self.data = np.full(shape, 0xFF, np.uint8)

    def copy(self, source: int, target: int) -> None:
        self.data[target] = self.data[source]

    def export(self, unit: int) -> Bytes:
        return np.array(self.data[unit])

    def import_(self, unit: int, data: Bytes) -> None:
        self.data[unit] = data


class KeysAndValues:
    """A store's pages, as [keys or values, token, head, head_dim] of one sequence."""

    def __init__(
        self, store: ReferenceStore, cache: Full | Window, capacity: Capacity, span: Span
    ) -> None:
        self._pages = store.data.view(page_dtype(cache, capacity.kv_type)).ravel()
        self._eight_bit = capacity.kv_type == "q8"
        self._ring = ring_pages(cache, capacity)
        self._span = span

    def write(self, positions: Ints, entries: Floats) -> None:
        entries, at = entries.swapaxes(0, 1), self._places(positions)
        if self._eight_bit:
            entries, self._pages["scales"][at] = maths.to_int8(entries)
        self._pages["codes"][at] = entries

    def read(self, positions: Ints) -> Floats:
        at = self._places(positions)
        entries: Floats = self._pages["codes"][at].astype(np.float32)
        if self._eight_bit:
            entries *= self._pages["scales"][at][..., None]
        return entries.swapaxes(0, 1)

    def _places(self, positions: Ints) -> tuple[Ints, slice, slice, Ints]:
        pages, offsets = np.divmod(positions, PAGE_TOKENS)
        if self._ring:
            pages = self._span.state * self._ring + pages % self._ring
        else:
            pages = np.array(self._span.pages)[pages]
        return pages, slice(None), slice(None), offsets
