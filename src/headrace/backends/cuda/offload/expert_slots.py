"""The GPU tier: the slots, and the memory that they lend and borrow (expert_slots.cuh)."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from headrace.backends.cuda.offload import prefetch
from headrace.backends.cuda.offload.host_tier import HostTier
from headrace.backends.cuda.offload.residency import ENTRY, Popularity, Residency
from headrace.backends.cuda.offload.slot_layout import (
    SlotLayout,
    cut_of,
    expert_sizes,
    part_offsets,
)
from headrace.backends.cuda.offload.slot_tables import COUNTER_BYTES, Counters, SlotTables
from headrace.backends.cuda.offload.spare_pages import SparePages
from headrace.backends.cuda.offload.streaming import LayerStream
from headrace.backends.cuda.probe import upload_rate
from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.kernel import Arguments, CudaKernel
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.errors import InferenceError
from headrace.experts.counters import Tier, TierCounters
from headrace.layers.ops import MoE

RESIZE = CudaKernel("expert_slots.cuh", "ResizeSlots")
LINK_SAMPLE_BYTES = 4 << 20
CLOCK_PERIOD = 1 << 28  # a whole number of turns of the kernels' 32-bit ticks


class ExpertSlots:
    """Layers are numbered from 0 here, in the order of `moes`. Without the address of memory for
    `staging`, steps do not prefetch. The slots of the `pool` are numbered first, and then those
    in the arena's `pages` KV pages."""

    def __init__(
        self,
        launcher: Launcher,
        arena: Arena,
        tables: SlotTables,
        moes: Sequence[MoE],
        layout: SlotLayout,
        pool: int,
        host: HostTier | None,
        staging: int | None,
        pages: int,
    ) -> None:
        self._launcher, self._device = launcher, launcher.device
        self.moes = moes
        self.host = host
        self.tables = tables
        self.link_bytes_per_second: float | None = None  # imitates a slower link
        # In tokens. Unused experts start at warmth 0, which must lie well in the past.
        self.clock = 1 << 12
        self.experts = max(len(moe.experts) for moe in moes)
        self._offsets = [part_offsets(moe) for moe in moes]
        self._bounds = list(accumulate(layout.sizes, initial=pool))
        self._popularity = Popularity(moes)
        self._pooled = self._first_lent = len(layout.sizes)
        every_size = expert_sizes(moes)
        most = len(every_size) - self._pooled
        self.spare_pages = SparePages(arena.page_arrays, pages, every_size, most)
        self._count = self._pooled + len(self.spare_pages)
        sizes = np.array([*layout.sizes, *self.spare_pages.capacities], np.uint32)
        self.resident_share = self._count / len(every_size)
        self.wave = min(self.experts, layout.universal, host.wave if host else self.experts)

        entries = np.zeros((len(moes), self.experts, 2), np.int32)
        entries[..., 0] = -1
        if layout.holds_all:
            self._fill(arena, entries)
        slots = np.zeros((self._count, 4), np.uint32)
        slots[:, 0], slots[:, 3] = 0xFFFFFFFF, sizes
        upload = self._device.upload
        upload(tables.slots, slots)
        upload(tables.entries, entries)
        upload(
            tables.addresses, np.array([*self._bounds[:-1], *self.spare_pages.addresses], np.int64)
        )
        upload(tables.capacities, sizes)
        if host and host.store.mapped:
            for moe, sources in zip(moes, tables.sources, strict=True):
                upload(sources, host.device_addresses(moe.layer))
        self.cuts = list(map(cut_of, moes, tables.sources))
        self._link = self._device.new_stream(urgent=True)
        self._reader = self._device.new_stream()
        self.prefetcher = self.stream = None
        if host and staging:
            mapped = host.store.mapped
            self.prefetcher = prefetch.Prefetcher(launcher, staging, moes, self.cuts, mapped=mapped)
        if host and layout.fits_two_layers(moes):
            self.stream = LayerStream(launcher, self, host, self._link)

    def age(self, tokens: int) -> int:
        self.clock = (self.clock + tokens) % CLOCK_PERIOD
        return self.clock

    def arguments(self, layer: int, moves: int | None = None) -> Arguments:
        """The kernels' `Cache`."""
        return {
            "slots": self.tables.slots,
            "addresses": self.tables.addresses,
            "slot_count": self._count,
            "entries": self.tables.entries,
            "experts": self.experts,
            "layer": layer,
            "expert_bytes": self._offsets[layer][-1],
            "moves": moves or self.tables.moves,
            "counters": self.tables.counters,
        }

    def fixed_slots(self, layer: int) -> Arguments:
        """Where no host is needed, each of the layer's experts lies at a known place."""
        assert not self.host
        first = self._bounds[sum(len(moe.experts) for moe in self.moes[:layer])]
        size = self._offsets[layer][-1]
        return {"first_slot": first, "slot_bytes": size, "counters": self.tables.counters}

    def staging(self, prefetches: bool) -> Arguments:
        """The kernels' `Staging`."""
        return self.prefetcher.staging if prefetches and self.prefetcher else prefetch.NO_STAGING

    def stage_guesses(self) -> None:
        """Call once a step has been launched."""
        if self.prefetcher:
            self.prefetcher.stage(self.clock, self.link_arguments(), self._link)

    def rehearse(self) -> None:
        """Name the kernels that no program launches on every run."""
        self._resize(0, self._count, 0)
        self.stage_guesses()
        if self.stream:
            self.stream.drop_unchosen(0, 0, 0)

    def lend(self, address: int) -> None:
        """Give up the slots from this address on, until `take_back`."""
        self._first_lent = bisect_right(self._bounds, address) - 1
        self._resize(self._first_lent, self._pooled, 0)

    def take_back(self) -> None:
        if self.stream:
            self.stream.end_prompt()
        self._resize(self._first_lent, self._pooled, self.tables.capacities)
        self._first_lent = self._pooled
        self._note_changes()

    def take_pages(self, pages: Sequence[int]) -> None:
        """Call before these KV pages are written."""
        if not (self.spare_pages and self.spare_pages.mark(pages, taken=True)):
            return
        self.stop_streaming()
        self._follow_pages()
        self._note_changes()

    def borrow_pages(self, pages: Sequence[int]) -> bool:
        """Nothing reads these KV pages again before it has written them. True if any was taken."""
        if is_news := self.spare_pages.mark(pages, taken=False):
            self._follow_pages()
        return is_news

    def check(self) -> None:
        """Raise what went wrong on the host, once the GPU has stopped using the slots."""
        if not self.host:
            return
        try:
            if time_out := self.tables.watchdog.take_time_out():
                self.host.abandon()
                raise time_out
            self.host.raise_failure()
        except InferenceError:
            self.empty()  # some slots were promised experts that never came
            self.host.store.forget_demoted()
            raise

    def stop_streaming(self) -> None:
        if self.stream:
            self.stream.stop()

    def empty(self) -> None:
        self.stop_streaming()
        self._resize(0, self._count, 0)
        self._resize(0, self._count, self.tables.capacities)
        self._resize(self._first_lent, self._pooled, 0)
        self._note_changes()

    def tell_host(self) -> Residency:
        """The mailbox tells only of misses. This covers the other ways that slots change hands."""
        assert self.host
        residency = self._read_residency(None)
        if self.host.demotes:
            table = self._device.download(self.tables.tallies, 4 * len(self.moes) * self.experts)
            floors = self._popularity.floors(table)
            for moe, on_gpu, counts, row in zip(self.moes, *residency, floors, strict=True):
                self.host.store.set_counts(
                    moe.layer, counts, row[: len(counts)], on_gpu, self.clock
                )
        return residency

    def link_bandwidth(self) -> float:
        """It is measured in the slots, which it empties."""
        self.empty()
        nbytes = min(LINK_SAMPLE_BYTES, self._bounds[-1] - self._bounds[0])
        return upload_rate(self._device, self._bounds[0], nbytes)

    def counters(self) -> TierCounters:
        own = self.own_counters()
        below = self.host.store.counters() if self.host else TierCounters()
        return TierCounters(
            gpu_hits=own.uses - own.misses,
            ram_hits=own.misses - below.disk_reads,
            disk_reads=below.disk_reads,
            disk_bytes=below.disk_bytes,
            link_bytes=own.moved_bytes,
            cpu_assists=own.assists,
        )

    def own_counters(self) -> Counters:
        table = self._device.download(self.tables.counters, COUNTER_BYTES, self._reader)
        return Counters(*table.view(np.uint64).tolist())

    def residency(self) -> dict[int, NDArray[np.uint8]]:
        below = self.host.store.residency() if self.host else {}
        return {
            moe.layer: np.where(on_gpu, Tier.GPU, below.get(moe.layer, Tier.DISK)).astype(np.uint8)
            for moe, on_gpu in zip(
                self.moes, self._read_residency(self._reader).on_gpu, strict=True
            )
        }

    def link_arguments(self) -> Arguments:
        """The kernels' `Link`."""
        rate = self.link_bytes_per_second
        return {
            "counters": self.tables.counters,
            "busy_until": self.tables.link_busy_until,
            "nanoseconds_per_byte": 1e9 / rate if rate else 0,
        }

    def _read_residency(self, stream: object) -> Residency:
        nbytes = ENTRY.itemsize * len(self.moes) * self.experts
        table = self._device.download(self.tables.entries, nbytes, stream)
        return Residency.of(table, self.moes, self.clock)

    def _fill(self, arena: Arena, entries: NDArray[np.int32]) -> None:
        slot = 0
        for layer, moe in enumerate(self.moes):
            for expert in range(len(moe.experts)):
                entries[layer, expert, 0] = slot
                for offset, part in zip(
                    self._offsets[layer], moe.experts.parts(expert), strict=False
                ):
                    arena.fill(self._bounds[slot] + offset, part)
                slot += 1

    def _note_changes(self) -> None:
        if self.host and self.host.serves_fetches:
            self.tell_host()

    def _follow_pages(self) -> None:
        self._device.upload(self.tables.capacities + 4 * self._pooled, self.spare_pages.capacities)
        self._resize(self._pooled, self._count, self.tables.capacities)

    def _resize(self, first: int, end: int, capacities: int) -> None:
        if first < end:
            arguments = {
                "cache": self.arguments(0),
                "first": first,
                "end": end,
                "capacities": capacities,
            }
            self._launcher.launch("resize slots", RESIZE, (1, 1, 1), arguments)
