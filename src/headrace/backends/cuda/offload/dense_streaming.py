"""The CPU's dense layers, brought to the GPU one at a time for a long prompt."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats
from headrace.backends.cuda.runtime.arena import Ledger
from headrace.backends.cuda.runtime.kernel import ceil_div
from headrace.backends.placement import PAGE_TOKENS, Use
from headrace.backends.protocol import CacheStore, Span
from headrace.checkpoint.tensor import Extent
from headrace.layers.caches import CacheSpec
from headrace.layers.trace import Trace

if TYPE_CHECKING:
    from headrace.backends.cpu.backend import CpuBackend
    from headrace.backends.cuda.runtime.driver import Device


class Overlay(Ledger):
    """One layer's memory. Every such layer's starts where the arena's next allocation will."""

    def __init__(self, arena: Ledger) -> None:
        super().__init__()
        self._arena = arena
        self._next = arena.take(0)
        self.extents: list[tuple[int, Extent]] = []
        self.tables: list[tuple[int, Callable[[], Floats]]] = []
        self.table_bytes = 0  # which stay in RAM
        self.cleared: list[tuple[int, int]] = []
        self.stores: dict[CacheSpec, CacheStore] = {}

    @property
    def device(self) -> "Device":
        return self._arena.device

    def take(self, nbytes: int, use: Use = "workspace") -> int:
        """Cleared, since another layer's weights would read as infinities in an unfilled page."""
        self.cleared.append((address := super().take(nbytes, use), nbytes))
        return address

    def floats(self, count: int, make: Callable[[], NDArray[Any]]) -> int:
        address = super().take(4 * count, "dense")
        self.tables.append((address, cache(lambda: make().astype(np.float32).reshape(count))))
        self.table_bytes += 4 * count
        return address

    def want(self, extent: Extent) -> int:
        self.extents.append((address := super().take(extent.nbytes, "dense"), extent))
        return address


@dataclass(frozen=True)
class StreamedLayers:
    """Their weights and caches live with `host`, which runs their steps."""

    host: "CpuBackend"
    overlays: Mapping[Trace, Overlay]

    def bring(self, layer: Trace, span: Span) -> None:
        overlay, weights = self.overlays[layer], self.host.loaded.context.weights.resident()
        device = overlay.device
        for address, nbytes in overlay.cleared:
            device.zero(address, nbytes)
        for address, table in overlay.tables:
            device.upload(address, table())
        # The weights go first, so that they cross the link while the caches are laid out.
        for address, extent in overlay.extents:
            device.upload(address, weights[extent])
        for spec, store in overlay.stores.items():
            for unit in _read_units(spec, span):
                store.import_(unit, self.host.stores[spec].export(unit))

    def send_back(self, layer: Trace, span: Span) -> None:
        for spec, store in self.overlays[layer].stores.items():
            for unit in _written_units(spec, span):
                self.host.stores[spec].import_(unit, store.export(unit))


def _read_units(spec: CacheSpec, span: Span) -> Iterator[int]:
    if spec.paged:
        yield from span.pages[: ceil_div(span.start, PAGE_TOKENS)]
    elif span.start:
        yield span.state


def _written_units(spec: CacheSpec, span: Span) -> Iterator[int]:
    if spec.paged:
        yield from span.pages[span.start // PAGE_TOKENS : ceil_div(span.end, PAGE_TOKENS)]
    else:
        yield from (span.state, *(slot for _, slot in span.snapshots))
