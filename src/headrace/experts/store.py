"""The RAM tier: slots over the model's files, filled on demand."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats, Ints
from headrace.checkpoint.expert_set import ExpertSet
from headrace.errors import BudgetError
from headrace.experts import _store
from headrace.experts.counters import TierCounters
from headrace.experts.heat import HALF_LIFE
from headrace.experts.layout import divide, full_slot_bytes, least_slot_bytes, shape_of
from headrace.experts.trace import TraceWriter
from headrace.sizes import format_size

Addresses = NDArray[np.uint64]

QUEUE_DEPTH = 8  # reads in flight


class DiskSeconds(NamedTuple):
    reading: float  # with any read in flight
    waiting: float  # with a fetch held up by one


class ExpertStore:
    """Keeps the most used experts of `layers` in `slot_bytes` of memory.

    Where that covers every expert, the files are mapped instead, if `may_map` and their file
    system agree. Either way a part lies at its file offset modulo 4096, unless a GPU has demoted
    it, and the 64 bytes after it are readable. With `direct`, reads bypass the page cache where
    the file system allows it.
    With `trace`, every fetch is recorded in that file.
    """

    def __init__(
        self,
        layers: Mapping[int, ExpertSet],
        slot_bytes: int,
        *,
        direct: bool = True,
        may_map: bool = True,
        trace: Path | None = None,
        queue_depth: int = QUEUE_DEPTH,
    ) -> None:
        if slot_bytes < (least := least_slot_bytes(layers, 1)):
            raise BudgetError(
                f"{format_size(slot_bytes)} of RAM cannot hold one expert of "
                f"{format_size(least, round_up=True)}; raise --ram"
            )
        files: dict[Path, int] = {}
        sources = [_source(key, experts, files) for key, experts in layers.items()]
        self.native = _store.Store(
            paths=[os.fsencode(path) for path in files],
            layers=sources,
            classes=divide([shape_of(experts) for experts in layers.values()], slot_bytes),
            map=may_map and slot_bytes >= full_slot_bytes(layers),
            half_life=HALF_LIFE,
            direct=direct,
            queue_depth=queue_depth,
        )
        self.mapped = self.native.mapped()
        self._layers = tuple(layers)
        self._trace = TraceWriter(trace, layers, slot_bytes) if trace else None

    @property
    def regions(self) -> list[tuple[int, int]]:
        """Page-aligned (address, bytes) ranges that hold every part a fetch can return."""
        return self.native.regions()

    @property
    def direct(self) -> bool:
        """Whether reads have bypassed the page cache so far."""
        return self.native.direct()

    @property
    def wave(self) -> int:
        """How many experts of any one layer can be held at once."""
        return self.native.wave()

    def fetch(
        self, layer: int, experts: Ints, heat: Floats, clock: int, *, in_order: bool = False
    ) -> Iterator[tuple[Ints, Addresses]]:
        """Start reading the misses now, and yield groups as they become ready, hits first.

        A group is (indices into `experts`, addresses [n, parts]) and is valid until the next is
        asked for, so any number of experts can pass through any pool. Iterate to the end: that
        is where a mapped file which shrank meanwhile is reported. With `in_order`, the groups
        follow the order given.

        `heat` is what each expert adds to its use count. `clock` is how many tokens this layer
        has seen, these included: a layer's counts fade by its own clock, so a prompt does not
        push out the experts of layers that it has yet to reach.
        """
        if self._trace:
            self._trace.record(layer, clock, experts, heat, self.seconds().waiting)
        return self.native.fetch(layer, experts, heat, clock, in_order)

    def prefetch(self, layer: int, experts: Ints) -> None:
        """Guess what the next fetch of `layer` will want, most likely first. Never blocks.

        Guesses are read only while no fetch waits for the disk. They add no heat, and lapse at
        the next call or when the layer is fetched.
        """
        self.native.prefetch(layer, experts)

    def set_counts(
        self,
        layer: int,
        counts: NDArray[np.float64],
        floors: NDArray[np.float64],
        on_gpu: NDArray[np.bool_],
        clock: int,
    ) -> None:
        """Adopt a GPU's use counts. They fade towards `floors`, which are added to them. Copies of
        the experts that it holds are the first to go."""
        self.native.set_floors(layer, floors)
        experts = np.arange(len(counts), dtype=np.int32)
        self.native.set_counts(layer, experts, np.where(on_gpu, _store.ON_GPU, counts), clock)

    def forget_demoted(self) -> None:
        """Drop what a GPU has written to the slots, and what it is still writing."""
        self.native.forget_demoted()

    def addresses(self, layer: int) -> Addresses:
        """Every expert's parts, [experts, parts]. Only a mapped store has them."""
        return self.native.addresses(layer)

    def assume_resident(self) -> None:
        """Say that a mapped store's regions are pinned, so that no fetch waits for a reader."""
        self.native.assume_resident()

    def counters(self) -> TierCounters:
        hits, reads, nbytes = self.native.counters()
        return TierCounters(ram_hits=hits, disk_reads=reads, disk_bytes=nbytes)

    def seconds(self) -> DiskSeconds:
        return DiskSeconds(*self.native.seconds())

    def residency(self) -> dict[int, NDArray[np.uint8]]:
        """Each expert's Tier, by layer."""
        return {layer: self.native.residency(layer) for layer in self._layers}

    def close(self) -> None:
        """Stop reading and give back the memory; every address dies. Unpin the regions first."""
        self.native.close()
        if self._trace:
            reading = 0 if self.mapped else self.seconds().reading
            self._trace.close(self.counters().disk_bytes / reading if reading else None)


def _source(key: int, experts: ExpertSet, files: dict[Path, int]) -> _store.LayerSource:
    parts = [part for expert in range(len(experts)) for part in experts.parts(expert)]
    return _store.LayerSource(
        key=key,
        part_bytes=[part.nbytes for part in experts.parts(0)],
        files=[files.setdefault(part.path, len(files)) for part in parts],
        offsets=[part.offset for part in parts],
    )
