"""The CPU's dense layers, brought to the GPU in turn for a long prompt."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes, Floats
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
    """One layer's memory. It starts where the arena's next allocation will, so layers share it."""

    def __init__(self, arena: Ledger) -> None:
        super().__init__()
        self._arena = arena
        self.address = self._next = arena.take(0)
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


class StreamedLayers:
    """Their weights and caches live with `host`, which runs their steps.

    With two buffers, a layer's weights cross the link while the layer before it runs.
    """

    def __init__(self, host: "CpuBackend", overlays: Mapping[Trace, Overlay]) -> None:
        self.overlays = overlays
        self._host = host
        self._following = dict(pairwise(overlays.values()))
        self._held: dict[int, Overlay] = {}  # whose weights each buffer was last sent
        self._returned: list[tuple[CacheSpec, int, Bytes]] = []
        self._device = device = next(iter(overlays.values())).device
        self._stream = device.new_stream()
        self._free, self._arrived = device.new_event(), device.new_event()

    def bring(self, layer: Trace, span: Span) -> None:
        overlay, device = self.overlays[layer], self._device
        self._send_weights(overlay)
        for address, nbytes in overlay.cleared:
            device.zero(address, nbytes)
        for spec, store in overlay.stores.items():
            for unit in _read_units(spec, span):
                store.import_(unit, self._host.stores[spec].export(unit))
        device.follow(self._arrived)
        following = self._following.get(overlay)
        if following and following.address != overlay.address:
            self._send_weights(following)

    def send_back(self, layer: Trace, span: Span) -> None:
        for spec, store in self.overlays[layer].stores.items():
            self._returned += ((spec, u, store.export(u)) for u in _written_units(spec, span))

    def store_caches(self) -> None:
        """Call once the next layer is launched, so that the GPU works meanwhile."""
        while self._returned:
            spec, unit, data = self._returned.pop()
            self._host.stores[spec].import_(unit, data)

    def end_pass(self) -> None:
        """What a cancelled pass left under way must not land in another's memory."""
        self._returned.clear()
        self._device.synchronize(self._stream)

    def _send_weights(self, overlay: Overlay) -> None:
        if self._held.get(overlay.address) is overlay:
            return
        device, weights = self._device, self._host.loaded.context.weights.resident()
        self._held.pop(overlay.address, None)  # in case a copy fails
        device.record(self._free)
        device.follow(self._free, self._stream)
        for address, table in overlay.tables:
            device.upload(address, table(), self._stream)
        for address, extent in overlay.extents:
            device.upload(address, weights[extent], self._stream)
        device.record(self._arrived, self._stream)
        self._held[overlay.address] = overlay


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
