"""What operations with a cache share: their stores, and running spans in parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from headrace.arrays import Bytes
from headrace.backends.caches import between_snapshots, exported_bytes, units, use_of
from headrace.backends.cpu import _kernels
from headrace.backends.cpu.batch import Batch, Rows, native_spans
from headrace.backends.cpu.lowering import Context
from headrace.backends.protocol import CacheStore
from headrace.layers.caches import CacheSpec


class CpuStore(ABC):
    def __init__(self, cache: CacheSpec, context: Context, unit_bytes: int) -> None:
        self._unit_bytes = unit_bytes
        self.memory = context.memory.reserve(
            units(cache, context.capacity) * unit_bytes, use_of(cache)
        )
        context.stores[cache] = self

    def unit(self, unit: int) -> Bytes:
        return self.memory()[unit * self._unit_bytes : (unit + 1) * self._unit_bytes]

    def copy(self, source: int, target: int) -> None:
        self.unit(target)[:] = self.unit(source)

    @abstractmethod
    def export(self, unit: int) -> Bytes: ...

    @abstractmethod
    def import_(self, unit: int, data: Bytes) -> None: ...


class PlainStore(CpuStore):
    """Kept in the layout in which it is exported."""

    def __init__(self, cache: CacheSpec, context: Context) -> None:
        super().__init__(cache, context, exported_bytes(cache, context.capacity))

    def export(self, unit: int) -> Bytes:
        return self.unit(unit).copy()

    def import_(self, unit: int, data: Bytes) -> None:
        self.unit(unit)[:] = data


def run_in_parts(
    run: Callable[[_kernels.Spans, _kernels.Table, _kernels.Table], None],
    store: CacheStore,
    batch: Batch,
    rows: tuple[Rows, Rows],
    longest: int = 0,
) -> None:
    """For a cache in state slots: a prompt's chunk stops for each snapshot, and after `longest`."""
    span = batch.spans[0]
    if not span.snapshots and not 0 < longest < span.length:
        return run(batch.native_spans, *map(batch.table, rows))
    for part, slot in between_snapshots(span, longest):
        own = slice(part.start - span.start, part.end - span.start)
        run(native_spans([part]), *(_kernels.Table(batch[each][own]) for each in rows))
        if slot is not None:
            store.copy(span.state, slot)
