"""A cache that the device keeps in the layout in which it is exported."""

from headrace.arrays import Bytes
from headrace.backends.caches import exported_bytes, units, use_of
from headrace.backends.cuda.lowering import Context
from headrace.layers.caches import CacheSpec


class PlainStore:
    def __init__(self, cache: CacheSpec, context: Context) -> None:
        self._arena, capacity = context.arena, context.capacity
        self._unit_bytes = exported_bytes(cache, capacity)
        self._first = self._arena.take(units(cache, capacity) * self._unit_bytes, use_of(cache))
        context.stores[cache] = self

    def address(self, unit: int = 0) -> int:
        return self._first + unit * self._unit_bytes

    def copy(self, source: int, target: int) -> None:
        self._arena.device.copy(self.address(target), self.address(source), self._unit_bytes)

    def export(self, unit: int) -> Bytes:
        return self._arena.device.download(self.address(unit), self._unit_bytes)

    def import_(self, unit: int, data: Bytes) -> None:
        self._arena.device.upload(self.address(unit), data)
