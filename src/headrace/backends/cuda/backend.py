"""The CUDA backend: steps as replayed graphs, and prompts as launches piece by piece."""

import time
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats
from headrace.backends.blocks import LMHead
from headrace.backends.cuda import prefill as prompt
from headrace.backends.cuda import probe, steps
from headrace.backends.cuda.batch import DeviceBatch, settle
from headrace.backends.cuda.footprint import footprint
from headrace.backends.cuda.offload import calibration
from headrace.backends.cuda.offload.expert_slots import CLEAR, ExpertSlots
from headrace.backends.cuda.offload.host_tier import HostTier
from headrace.backends.cuda.offload.slot_layout import cut_slots
from headrace.backends.cuda.offload.streaming import DROP
from headrace.backends.cuda.operations import CudaOperations
from headrace.backends.cuda.ops.sampling.launch import DeviceSampler, DeviceStepSampler
from headrace.backends.cuda.runtime.arena import Arena, aligned
from headrace.backends.cuda.runtime.graphs import Graphs
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.scratch import ALIGNMENT
from headrace.backends.placement import GraphDedup, Placement
from headrace.backends.protocol import Span
from headrace.backends.sampling import GREEDY, SamplingMetadata
from headrace.experts.counters import TierCounters

if TYPE_CHECKING:
    from headrace.backends.cuda.runtime.driver import Device

Forward = Callable[[DeviceBatch], None]

# How far the host may run ahead of the GPU in a prompt: enough to keep it busy, and little enough
# that steps and cancellation do not wait long.
PIECES_IN_FLIGHT = 3
# A prompt ages the cache by no more than this, or it would flush what steps have learnt.
PROMPT_AGEING_TOKENS = 32
CLOCK_PERIOD = 1 << 28  # a whole number of turns of the kernels' 32-bit ticks


class KernelTime(NamedTuple):
    label: str
    seconds: float
    nbytes: int


@dataclass(frozen=True)
class CudaStep:
    backend: "CudaBackend"
    head: LMHead
    rows: int
    bucket: int

    @property
    def sampler(self) -> DeviceStepSampler:
        logits = self.backend.buffers.batch(self.bucket).buffers(self.head)["logits"]
        return DeviceStepSampler(self.backend.sampler, logits)

    def tokens(self) -> list[int]:
        self.backend.finish()
        return self.backend.sampler.tokens(self.rows)

    def logits(self, row: int) -> Floats:
        nbytes = 4 * self.head.matrix.shape[0]
        first = self.sampler.logits
        return self.backend.read_floats(first + row * nbytes, 1, self.head.matrix.shape[0]).ravel()

    def hidden(self) -> Floats:
        return self.backend.read_hidden(self.backend.buffers.batch(self.rows))


class CudaBackend(CudaOperations):
    """`host_slot_bytes` is the RAM behind the GPU's slots. A `cpu_share` of None is calibrated."""

    def __init__(
        self,
        placement: Placement,
        host_slot_bytes: int,
        *,
        threads: int,
        cpu_share: float | None,
        graph_dedup: GraphDedup = "off",
        report: Callable[[str], None] = lambda line: None,
        device: "Device | None" = None,
    ) -> None:
        if device is None:
            from headrace.backends.cuda.runtime.driver import Device

            device = Device()
        self._device = device
        self._placement = placement
        with ExitStack() as opened:
            opened.callback(device.close)
            self._load(opened, Launcher(device, report), host_slot_bytes)
            self._share_with_cpu(threads, cpu_share)
            self._owned = opened.pop_all()
        self._threads = threads
        self.prefetches = True
        self._uncalibrated: bool = self._host is not None and cpu_share is None
        self.graphs = Graphs(device, graph_dedup)
        self._buckets = steps.buckets(placement.capacity.step_rows)
        self._pieces_done = [device.new_event() for _ in range(PIECES_IN_FLIGHT)]
        self._prompt: prompt.Prompt | None = None
        self._profile: list[KernelTime] | None = None

    def prepare(self, forward: Forward, head: LMHead) -> None:
        """Compile every kernel side by side, and capture the graphs, before the first request."""
        self._device.bind()

        def everything() -> None:
            for rows in self._buckets:
                self._step(forward, head, rows)
            self._stage_guesses()
            self.sampler.rehearse()
            if self._uncalibrated:
                self.cpu_share = 1.0
                self._step(forward, head, 1)
            self._prompt_tokens = self._placement.capacity.window
            batch = replace(self.buffers.batch(1), piece=Span(0, 1, (), 0))
            forward(batch)
            settle(self._launcher, batch)
            self._apply_head(self.buffers.batch(1), head)

        kernels = [launch.kernel for launch in self._launcher.rehearse(everything)]
        self._stop_streaming()
        self._device.load([*dict.fromkeys(kernels), CLEAR, DROP], self._launcher.report)
        if self._uncalibrated:
            self._uncalibrated = False
            self.calibrate(forward, head)
        for rows in self._buckets:
            self._capture(forward, head, rows)
        if self.graphs.dedup != "off":
            self._launcher.report(self.graphs.describe())

    def calibrate(self, forward: Forward, head: LMHead) -> None:
        """Set `cpu_share` by timing steps. They overwrite the first page and the first state."""
        assert self.cache and self._host
        cache, store = self.cache, self._host.store

        def seconds_not_on_disk() -> float:
            return time.perf_counter() - store.seconds().waiting

        def step(hidden: Floats, cpu_share: float) -> calibration.Timed:
            self.cpu_share = cpu_share
            self._capture(forward, head, 1)
            before, started = cache.counters(), seconds_not_on_disk()
            self.start_step([Span(0, 1, (0,), 0)], hidden, forward, head, [GREEDY]).tokens()
            seconds, counted = seconds_not_on_disk() - started, cache.counters() - before
            return calibration.Timed(seconds, counted.uses - counted.gpu_hits)

        gate = self._placement.moes[0].experts.gate[0]
        machine = self._device.name, self._threads, cache.link_bytes_per_second
        setting = machine, store.mapped, gate.shape, gate.quant_type.name
        self.prefetches = False  # the share is of the misses that nobody foresaw
        costs = calibration.miss_costs(
            step, self._placement.hidden_size, setting, in_ram=store.mapped
        )
        self.prefetches = True
        cache.empty()
        self.cpu_share = costs.best_share(cache.resident_share) if costs else 0.0
        if costs:
            self._launcher.report(costs.describe(self.cpu_share))

    def start_step(
        self,
        spans: Sequence[Span],
        hidden: Floats,
        forward: Forward,
        head: LMHead,
        draws: Sequence[SamplingMetadata],
    ) -> CudaStep:
        self._device.bind()
        rows = self._bucket(len(hidden))
        self._clock = (self._clock + 1) % CLOCK_PERIOD
        self.buffers.write(spans, hidden, draws, rows, self._clock)
        self._stop_streaming()
        if self._host and (self.cpu_share or self._host.serves_fetches):
            self._host.wake()
        if self._profile is None:
            self.graphs.replay(self._capture(forward, head, rows))
            self._stage_guesses()
        else:
            self._profile += self._time_kernels(forward, head, rows)
        return CudaStep(self, head, len(hidden), rows)

    def begin_prompt(self, span: Span, longest_piece: int) -> None:
        self._device.bind()
        self._clock = (self._clock + min(span.length, PROMPT_AGEING_TOKENS)) % CLOCK_PERIOD
        if span.length <= self._placement.capacity.chunk:
            longest_piece = span.length  # mixtures then take the pieces joined
        address = self._pool_end - prompt.borrowed_bytes(
            self._placement, span.length, longest_piece
        )
        if self.cache:
            self.cache.lend(address)
        self._prompt_tokens = span.length
        self._prompt = prompt.Prompt(
            self._device, self._placement, span, longest_piece, address, self._clock
        )
        if self._host and self._host.serves_fetches:
            self._host.wake()

    def batch(self, spans: Sequence[Span], hidden: Floats) -> DeviceBatch:
        assert self._prompt
        (span,) = spans
        return self._prompt.fill(span, hidden)

    def end_piece(self, batch: DeviceBatch) -> None:
        settle(self._launcher, batch)
        event = self._pieces_done.pop(0)
        self._pieces_done.append(event)
        self._device.await_event(event)
        self._device.record(event)
        if self._host and self._host.serves_fetches:
            self.finish()  # a failed read must not be built on, nor blamed on another request

    def end_prompt(self) -> None:
        self._prompt = None
        if self.cache:
            self.cache.take_back()
        self.finish()

    def read_hidden(self, batch: DeviceBatch) -> Floats:
        settle(self._launcher, batch)
        return self.read_floats(batch.hidden, batch.tokens, batch.width)

    def logits(self, batch: DeviceBatch, head: LMHead, rows: range) -> Floats:
        settle(self._launcher, batch)
        logits = np.empty((len(rows), head.matrix.shape[0]), np.float32)
        for first in range(0, len(rows), self._buckets[-1]):
            count = min(self._buckets[-1], len(rows) - first)
            step = self.buffers.batch(self._bucket(count))
            row_bytes = 4 * batch.width
            self._device.copy(
                step.hidden, batch.hidden + rows[first] * row_bytes, count * row_bytes
            )
            address = self._apply_head(step, head)
            logits[first : first + count] = self.read_floats(address, count, logits.shape[1])
        return logits

    def finish(self) -> None:
        """Wait for the GPU, and raise what went wrong meanwhile."""
        self._device.synchronize()
        if self._host and not self._prompt:
            self._host.rest()
        if self.cache:
            self.cache.check()

    def read_floats(self, address: int, rows: int, width: int) -> Floats:
        self.finish()
        return (
            self._device.download(address, 4 * rows * width).view(np.float32).reshape(rows, width)
        )

    def counters(self) -> TierCounters:
        self._device.bind()
        return self.cache.counters() if self.cache else TierCounters()

    def residency(self) -> dict[int, NDArray[np.uint8]]:
        self._device.bind()
        return self.cache.residency() if self.cache else {}

    def peak_bytes(self) -> int | None:
        """Nothing is freed before `close`, so the present figure is also the peak."""
        return probe.process_gpu_bytes()

    def profile_step(self, run: Callable[[], None]) -> list[KernelTime]:
        """Time each kernel of the steps that `run` causes. They then run one at a time."""
        self._profile = []
        try:
            run()
            return self._profile
        finally:
            self._profile = None

    def close(self) -> None:
        self._owned.close()

    def _load(self, opened: ExitStack, launcher: Launcher, host_slot_bytes: int) -> None:
        placement, moes, capacity = (
            self._placement,
            self._placement.moes,
            self._placement.capacity,
        )
        needs = footprint(placement)
        lendable = prompt.borrowed_bytes(placement, capacity.window, capacity.chunk)
        slot_bytes = min(placement.slot_bytes, needs.full_slot_bytes) // ALIGNMENT * ALIGNMENT
        arena = Arena(self._device, needs.fixed - needs.runtime + slot_bytes)
        pool_bytes = slot_bytes if moes else lendable
        pool = arena.take(pool_bytes)
        self._pool_end = pool + aligned(pool_bytes)
        self._host: HostTier | None = None
        cache = None
        if moes:
            layout = cut_slots(moes, pool_bytes, lendable)
            if not layout.holds_all:
                self._host = HostTier(self._device, moes, host_slot_bytes, launcher.report)
                opened.callback(self._close_host, self._host)
            cache = ExpertSlots(launcher, arena, moes, layout, pool, self._host)
        super().__init__(launcher, arena, placement, cache)
        self.buffers = steps.StepBuffers(self._device, arena, placement)
        self.sampler = DeviceSampler(
            launcher, arena, placement.vocabulary_size, capacity.step_rows, self.buffers.draws
        )
        arena.load()
        self._device.synchronize()

    def _close_host(self, host: HostTier) -> None:
        with ExitStack() as closing:
            closing.callback(host.close)
            self._device.bind()
            self._device.synchronize_all()

    def _share_with_cpu(self, threads: int, cpu_share: float | None) -> None:
        if not self._host:
            return
        if cpu_share != 0 or self._host.serves_fetches:
            self._host.serve(self._placement.capacity.step_rows, threads if cpu_share != 0 else 0)
        self.cpu_share = cpu_share or 0.0

    def _stop_streaming(self) -> None:
        if self.cache:
            self.cache.stop_streaming()

    def _bucket(self, rows: int) -> int:
        return self._buckets[bisect_left(self._buckets, rows)]

    def _stage_guesses(self) -> None:
        if self.cache and self.prefetches:
            self.cache.stage_guesses(self._clock)

    def _step(self, forward: Forward, head: LMHead, rows: int) -> None:
        batch = self.buffers.batch(rows)
        forward(batch)
        if self.cache and self.cache.prefetch:
            self.cache.prefetch.end_step(batch.clock)
        self.sampler.draw(self._apply_head(batch, head), rows)

    def _capture(self, forward: Forward, head: LMHead, rows: int) -> Hashable:
        """The key of the step's graph."""
        key = forward, head, rows, self.cpu_share, self.cache and self.cache.link_bytes_per_second
        if key not in self.graphs:
            work = partial(self._step, forward, head, rows)
            self._device.load(
                [launch.kernel for launch in self._launcher.rehearse(work)], self._launcher.report
            )
            self.graphs.add(key, *self._launcher.capture(partial(self.buffers.upload, rows), work))
        return key

    def _time_kernels(self, forward: Forward, head: LMHead, rows: int) -> list[KernelTime]:
        marks: list[object] = []
        work = partial(self._step, forward, head, rows)
        graph, launches = self._launcher.capture(partial(self.buffers.upload, rows), work, marks)
        self._device.replay(self._device.instantiate(graph))
        self._stage_guesses()
        self._device.synchronize()
        return [
            KernelTime(launch.label, self._device.seconds_between(*around), launch.nbytes)
            for launch, around in zip(launches, pairwise(marks), strict=True)
        ]
