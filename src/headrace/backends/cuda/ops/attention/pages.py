"""Keys and values on the device: a pool of pages, or a ring of them in each state slot."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.arrays import Bytes
from headrace.backends.caches import as_bytes, page_dtype, ring_pages, units, use_of
from headrace.backends.cuda.runtime.arena import Ledger
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.placement import Capacity
from headrace.layers.caches import Full, Latent, Window


class Ring(NamedTuple):
    """A sequence's page p is the ring's page `p % pages`."""

    codes: int
    scales: int
    pages: int


class DevicePages:
    """The codes and the scales of each page are as exported, but lie in two arrays."""

    def __init__(self, cache: Full | Window | Latent, capacity: Capacity, arena: Ledger) -> None:
        self._arena = arena
        self._dtype = page_dtype(cache, capacity.kv_type)
        self.ring = ring_pages(cache, capacity)
        self._unit_pages = self.ring or 1
        self.code_bytes = self._dtype["codes"].itemsize
        self.scale_bytes = self._dtype.itemsize - self.code_bytes
        count, use = units(cache, capacity) * self._unit_pages, use_of(cache)
        self.codes = arena.take(count * self.code_bytes, use)
        self.scales = arena.take(count * self.scale_bytes, use)

    def copy(self, source: int, target: int) -> None:
        for (_, start, nbytes), (_, to, _) in zip(
            self._parts(source), self._parts(target), strict=True
        ):
            self._arena.device.copy(to, start, nbytes)

    def export(self, unit: int) -> Bytes:
        pages = np.empty(self._unit_pages, self._dtype)
        for name, address, nbytes in self._parts(unit):
            stored = self._arena.device.download(address, nbytes)
            pages[name] = stored.view(pages[name].dtype).reshape(pages[name].shape)
        return as_bytes(pages)

    def import_(self, unit: int, data: Bytes) -> None:
        for name, address, _ in self._parts(unit):
            self._arena.device.upload(address, data.view(self._dtype)[name])

    def ring_of(self, slot: int) -> Ring:
        first = slot * self._unit_pages
        codes, scales = self.codes + first * self.code_bytes, self.scales + first * self.scale_bytes
        return Ring(codes, scales, self._unit_pages)

    def copy_pages(self, launcher: Launcher, source: Ring, target: Ring, end: int) -> None:
        """As many of a sequence's pages before page `end` as a slot's ring holds."""
        pages = range(max(0, end - self.ring), end)
        wraps = {page for page in pages if not (page % source.pages and page % target.pages)}
        for first, last in pairwise(sorted({pages.start, *wraps, end})):
            start, to, count = first % source.pages, first % target.pages, last - first
            for part, size in enumerate((self.code_bytes, self.scale_bytes)):
                launcher.copy(target[part] + to * size, source[part] + start * size, count * size)

    def _parts(self, unit: int) -> Iterator[tuple[str, int, int]]:
        own = self.ring_of(unit)
        yield "codes", own.codes, own.pages * self.code_bytes
        if self.scale_bytes:
            yield "scales", own.scales, own.pages * self.scale_bytes
