"""Keys and values on the device: a pool of pages, or a ring of them in each state slot."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.arrays import Bytes
from headrace.backends.caches import as_bytes, page_dtype, ring_pages
from headrace.backends.cuda.lowering import Context
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.stores import UnitArray
from headrace.layers.caches import Full, Latent, Window


class Ring(NamedTuple):
    """A sequence's page p is the ring's page `p % pages`."""

    codes: int
    scales: int
    pages: int


class DevicePages:
    """The codes and the scales of each page are as exported, but lie in two arrays."""

    def __init__(self, cache: Full | Window | Latent, context: Context) -> None:
        self._dtype = page_dtype(cache, context.capacity.kv_type)
        self.ring = ring_pages(cache, context.capacity)
        self._unit_pages = self.ring or 1
        self._arrays = {
            name: UnitArray(cache, context, self._unit_pages * self._dtype[name].itemsize)
            for name in self._dtype.names or ()
        }
        self.code_bytes = self._dtype["codes"].itemsize
        self.scale_bytes = self._dtype.itemsize - self.code_bytes
        self.codes = self._arrays["codes"].address()
        self.scales = self._arrays["scales"].address() if self.scale_bytes else self.codes

    def copy(self, source: int, target: int) -> None:
        for array in self._arrays.values():
            array.copy(source, target)

    def export(self, unit: int) -> Bytes:
        pages = np.empty(self._unit_pages, self._dtype)
        for name, array in self._arrays.items():
            pages[name] = array.export(unit).view(pages[name].dtype).reshape(pages[name].shape)
        return as_bytes(pages)

    def import_(self, unit: int, data: Bytes) -> None:
        for name, array in self._arrays.items():
            array.import_(unit, as_bytes(data.view(self._dtype)[name]))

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
