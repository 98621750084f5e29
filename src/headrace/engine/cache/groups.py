"""A page or a state slot of the whole model, over all its caches and devices."""

from itertools import accumulate

import numpy as np

from headrace.arrays import Bytes
from headrace.backends.caches import exported_bytes
from headrace.backends.placement import Capacity
from headrace.backends.protocol import CacheStore
from headrace.layers.caches import CacheSpec


class CacheGroup:
    """The caches that one page number, or one state slot, spans. An exported unit is their own,
    in the model's order, however the layers are divided among devices."""

    def __init__(self, stores: dict[CacheSpec, CacheStore], capacity: Capacity) -> None:
        self._stores = tuple(stores.values())
        *self._starts, self.unit_bytes = accumulate(
            (exported_bytes(cache, capacity) for cache in stores), initial=0
        )

    def copy(self, source: int, target: int) -> None:
        for store in self._stores if source != target else ():
            store.copy(source, target)

    def export(self, unit: int, out: Bytes) -> None:
        for store, part in zip(self._stores, self._parts(out), strict=False):
            part[:] = store.export(unit)

    def import_(self, unit: int, data: Bytes) -> None:
        for store, part in zip(self._stores, self._parts(data), strict=False):
            store.import_(unit, part)

    def _parts(self, data: Bytes) -> list[Bytes]:
        if len(data) != self.unit_bytes:
            raise ValueError(f"a unit of these caches has {self.unit_bytes} bytes, not {len(data)}")
        return np.split(data, self._starts[1:])
