"""An array of pages or state slots on the device."""

from headrace.arrays import Bytes
from headrace.backends.caches import exported_bytes, use_of
from headrace.backends.cuda.lowering import Context
from headrace.layers.caches import CacheSpec


class UnitArray:
    """State slots beyond the device's lie in RAM, where no kernel reads them."""

    def __init__(self, cache: CacheSpec, context: Context, unit_bytes: int) -> None:
        self._arena, capacity = context.arena, context.capacity
        self.unit_bytes = unit_bytes
        self._on_device = capacity.pages if cache.paged else capacity.state_slots
        self._first = self._arena.take(self._on_device * unit_bytes, use_of(cache))
        self._ram = context.snapshot_ram
        self._part = self._ram.reserve(0 if cache.paged else unit_bytes)

    def address(self, unit: int = 0) -> int:
        if unit >= self._on_device:
            return self._in_ram(unit).ctypes.data
        return self._first + unit * self.unit_bytes

    def copy(self, source: int, target: int) -> None:
        self._arena.device.copy(self.address(target), self.address(source), self.unit_bytes)

    def export(self, unit: int) -> Bytes:
        if unit >= self._on_device:
            self._arena.device.synchronize()
            return self._in_ram(unit).copy()
        return self._arena.device.download(self.address(unit), self.unit_bytes)

    def import_(self, unit: int, data: Bytes) -> None:
        self._arena.device.upload(self.address(unit), data)

    def _in_ram(self, unit: int) -> Bytes:
        return self._ram.slot(unit - self._on_device, self._arena.device)[self._part]


def plain_store(cache: CacheSpec, context: Context) -> UnitArray:
    """A cache that the device keeps in the layout in which it is exported."""
    store = UnitArray(cache, context, exported_bytes(cache, context.capacity))
    context.stores[cache] = store
    return store
