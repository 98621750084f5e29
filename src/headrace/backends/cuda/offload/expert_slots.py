"""The GPU tier: the slots, and the tables through which kernels manage them (expert_slots.cuh)."""

import time
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from headrace.backends.blocks import MoE
from headrace.backends.cuda.offload import prefetch
from headrace.backends.cuda.offload.host_tier import MOST_ASSISTS, HostTier
from headrace.backends.cuda.offload.slot_layout import SlotLayout, part_offsets, segment_table
from headrace.backends.cuda.offload.streaming import FETCH_BLOCKS, LayerStream, StreamedLayer
from headrace.backends.cuda.runtime.arena import Arena, aligned
from headrace.backends.cuda.runtime.kernel import CudaKernel, template
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.errors import InferenceError
from headrace.experts.counters import Tier, TierCounters

COUNTER_BYTES, NOTICE_BYTES = 6 * 8, 128
PATIENCE_SECONDS = 120  # as in fetching.cuh
CLEAR = CudaKernel("expert_slots.cuh", "ClearSlots")
STEP_FETCH_BLOCKS = 64  # a step waits for its misses, and more blocks empty staging buffers sooner
FETCH = CudaKernel("fetching.cuh", "Fetch")


def _move_list_bytes(experts: int) -> int:
    return 16 * (experts + 1)


def table_bytes(moes: Sequence[MoE]) -> int:
    if not moes:
        return 0
    experts = max(len(block.experts) for block in moes)
    entries = len(moes) * experts
    sizes = [16 * entries, 8 * entries, 4 * entries, 8 * entries, COUNTER_BYTES, 4 * MOST_ASSISTS]
    sizes += [8, *[_move_list_bytes(experts)] * 3, *prefetch.table_sizes(moes)]
    for block in moes:  # where the host has each part, and the three matrices' factors
        sizes += [8 * experts * len(block.experts.parts(0)), *[4 * experts] * 3]
        sizes.append(NOTICE_BYTES * block.top_k)
    return sum(map(aligned, sizes))


class ExpertSlots:
    """Layers are numbered from 0 here, in the order of `moes`."""

    def __init__(
        self,
        launcher: Launcher,
        arena: Arena,
        moes: Sequence[MoE],
        layout: SlotLayout,
        pool: int,
        host: HostTier | None,
    ) -> None:
        self._launcher, self._device = launcher, launcher.device
        self._moes = moes
        self.host = host
        self.link_bytes_per_second: float | None = None  # imitates a slower link in steps
        self._experts = max(len(block.experts) for block in moes)
        self._offsets = [part_offsets(block) for block in moes]
        self._bounds = list(accumulate(layout.sizes, initial=pool))
        self._count = self._first_lent = len(layout.sizes)
        self.resident_share = self._count / sum(len(block.experts) for block in moes)
        self.wave = min(self._experts, layout.universal, host.store.wave if host else self._experts)
        streams_layers = (
            bool(host and host.store.mapped)
            and layout.universal >= min(2 * self._experts, self._count)
            and self.wave == self._experts
        )

        entries = np.zeros((len(moes), self._experts, 2), np.int32)
        entries[..., 0] = -1
        if layout.holds_all:
            self._fill(arena, entries)
        slots = np.zeros((self._count, 4), np.uint32)
        slots[:, 0], slots[:, 3] = 0xFFFFFFFF, layout.sizes
        self._slots, self._entries = arena.put(slots), arena.put(entries)
        self._addresses = arena.put(np.array(self._bounds[:-1], np.int64))
        self._capacities = arena.put(np.array(layout.sizes, np.uint32))
        self.counter_table = arena.zeros(COUNTER_BYTES)
        self.assisted = arena.take(4 * MOST_ASSISTS)
        self.notices = [arena.zeros(NOTICE_BYTES * block.top_k) for block in moes]
        self.moves, *layer_moves = (arena.zeros(_move_list_bytes(self._experts)) for _ in range(3))
        self._sources = [
            arena.put(host.device_addresses(block.layer))
            if host and host.store.mapped
            else arena.take(8 * len(block.experts) * len(block.experts.parts(0)))
            for block in moes
        ]
        self._cuts = list(map(segment_table, moes, self._sources))
        self._link_busy_until = arena.zeros(8)
        self._link = self._device.new_stream(urgent=True)
        self.prefetch = None
        if host and host.store.mapped:
            self.prefetch = prefetch.Prefetcher(launcher, arena, moes, self._cuts)
        self._reader = self._device.new_stream()
        self._checked_at = time.monotonic()
        self.stream = None
        if streams_layers:
            layers = [self._streamed(i, layer_moves[i % 2]) for i in range(len(moes))]
            self.stream = LayerStream(launcher, layers, self._link)

    def arguments(self, layer: int, moves: int | None = None) -> tuple[int, ...]:
        """The kernels' `Cache`."""
        tables = self._slots, self._addresses, self._count, self._entries, self._experts
        return (*tables, layer, self._offsets[layer][-1], moves or self.moves, self.counter_table)

    def fixed_slots(self, layer: int) -> tuple[int, int]:
        """Where no host is needed: the address of the layer's first expert, and each one's size."""
        assert not self.host
        first = sum(len(block.experts) for block in self._moes[:layer])
        return self._bounds[first], self._offsets[layer][-1]

    def fetch(self, layer: int, *, is_step: bool) -> None:
        """Carry out the moves that the router listed."""
        assert self.host
        if self.host.serves_fetches:
            parts = len(self._moes[layer].experts.parts(0))
            to_host = self.host.mailbox, self.host.host_to_device
            self._launcher.launch(
                "wait: experts from the host",
                CudaKernel("fetching.cuh", template("LocateExperts", parts)),
                (1, 1, 1),
                (self.moves, *to_host, self.counter_table, self._sources[layer]),
            )
        ways = *self.staging(is_step=is_step), *self._link_arguments(is_step=is_step)
        self._launcher.launch(
            "transfer: missing experts",
            FETCH,
            (STEP_FETCH_BLOCKS if is_step else FETCH_BLOCKS, 1, 1),
            (self.moves, layer * self._experts, *ways, *self._cuts[layer]),
        )

    def staging(self, *, is_step: bool) -> tuple[int, ...]:
        """The kernels' `Staging`."""
        return self.prefetch.staging if is_step and self.prefetch else prefetch.NO_STAGING

    def stage_guesses(self, clock: int) -> None:
        """Call once the step with this clock has been launched."""
        if self.prefetch:
            self.prefetch.stage(clock, self._link_arguments(is_step=True), self._link)

    def stop_streaming(self) -> None:
        if self.stream:
            self.stream.stop()

    def lend(self, address: int) -> None:
        """Give up the slots from this address on, until `take_back`."""
        self._first_lent = bisect_right(self._bounds, address) - 1
        self._clear(self._first_lent, 0)

    def take_back(self) -> None:
        if self.stream:
            self.stream.end_prompt()
        self._clear(self._first_lent, self._capacities)
        self._first_lent = self._count

    def check(self) -> None:
        """Raise what went wrong on the host, once the GPU has stopped using the slots."""
        try:
            if self.host:
                self.host.raise_failure()
            # Reading the counters takes too long to do after every step.
            since, self._checked_at = self._checked_at, time.monotonic()
            if self._checked_at - since >= PATIENCE_SECONDS and self._read_counters()[-1]:
                self._device.zero(self.counter_table + COUNTER_BYTES - 8, 8)
                raise InferenceError("the GPU waited two minutes for experts; check the disk")
        except InferenceError:
            self.empty()  # some slots were promised experts that never came
            raise

    def empty(self) -> None:
        self.stop_streaming()
        self._clear(0, self._capacities)
        self._clear(self._first_lent, 0)

    def counters(self) -> TierCounters:
        uses, misses, moved, _, assists, _ = self._read_counters()
        below = self.host.store.counters() if self.host else TierCounters()
        return TierCounters(
            gpu_hits=uses - misses,
            ram_hits=misses - below.disk_reads,
            disk_reads=below.disk_reads,
            disk_bytes=below.disk_bytes,
            link_bytes=moved,
            cpu_assists=assists,
        )

    def foreseen_bytes(self) -> int:
        """Of missing experts, the bytes that had crossed the link before they were chosen."""
        return self._read_counters()[3]

    def residency(self) -> dict[int, NDArray[np.uint8]]:
        entries = self._device.download(
            self._entries, 8 * len(self._moes) * self._experts, self._reader
        )
        resident = entries.view(np.int32).reshape(-1, self._experts, 2)[..., 0] >= 0
        below = self.host.store.residency() if self.host else {}
        return {
            block.layer: np.where(
                resident[layer, : len(block.experts)], Tier.GPU, below.get(block.layer, Tier.DISK)
            ).astype(np.uint8)
            for layer, block in enumerate(self._moes)
        }

    def _link_arguments(self, *, is_step: bool) -> tuple[float, ...]:
        """The kernels' `Link`."""
        rate = self.link_bytes_per_second if is_step else None
        return self.counter_table, self._link_busy_until, 1e9 / rate if rate else 0.0

    def _read_counters(self) -> list[int]:
        table = self._device.download(self.counter_table, COUNTER_BYTES, self._reader)
        return [int(count) for count in table.view(np.uint64)]

    def _fill(self, arena: Arena, entries: NDArray[np.int32]) -> None:
        slot = 0
        for layer, block in enumerate(self._moes):
            for expert in range(len(block.experts)):
                entries[layer, expert, 0] = slot
                for offset, part in zip(
                    self._offsets[layer], block.experts.parts(expert), strict=False
                ):
                    arena.want(part, self._bounds[slot] + offset)
                slot += 1

    def _streamed(self, layer: int, moves: int) -> StreamedLayer:
        fetching = moves, *self._link_arguments(is_step=False), *self._cuts[layer]
        experts = len(self._moes[layer].experts)
        return StreamedLayer(experts, self.arguments(layer, moves), fetching)

    def _clear(self, first: int, capacities: int) -> None:
        if first < self._count:
            self._launcher.launch(
                "clear slots", CLEAR, (1, 1, 1), (*self.arguments(0), first, capacities)
            )
