"""The CUDA backend: steps as replayed graphs, and prompts as launches chunk by chunk."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Bytes, Floats
from headrace.backends.cuda.loaded import Loaded, footprint
from headrace.backends.cuda.offload import prefetch
from headrace.backends.cuda.offload.cpu_share import CpuShare
from headrace.backends.cuda.offload.dense_streaming import StreamedLayers
from headrace.backends.cuda.offload.expert_slots import ExpertSlots
from headrace.backends.cuda.offload.host_tier import HostTier
from headrace.backends.cuda.offload.slot_layout import cut_slots, full_bytes, least_bytes
from headrace.backends.cuda.offload.spare_pages import TakingStore
from headrace.backends.cuda.ops.gemm.tiling import short_prompt_tokens
from headrace.backends.cuda.ops.sampling.launch import DeviceSampler, DeviceStepSampler
from headrace.backends.cuda.prefill import CHUNKS_IN_FLIGHT, CudaPrefill
from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.graphs import Graphs
from headrace.backends.cuda.runtime.kernel import ceil_div
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.short_prompts import ShortPrompts
from headrace.backends.cuda.step_graphs import StepGraphs
from headrace.backends.cuda.steps import buckets
from headrace.backends.lowering import ALIGNMENT
from headrace.backends.placement import PAGE_TOKENS, GraphDedup, Placement
from headrace.backends.protocol import Inputs, Lap, Span
from headrace.backends.sampling import SamplingMetadata
from headrace.experts.counters import TierCounters
from headrace.layers.trace import Trace
from headrace.platform.gpus import process_gpu_bytes

if TYPE_CHECKING:
    from headrace.backends.cpu.backend import CpuBackend
    from headrace.backends.cuda.runtime.driver import Device

# A prompt ages the cache by no more than this, or it would flush what steps have learnt.
PROMPT_AGEING_TOKENS = 32


@dataclass(slots=True)
class CudaStep:
    backend: "CudaBackend"
    trace: Trace
    rows: int
    bucket: int
    _has_ended: bool = False

    @property
    def sampler(self) -> DeviceStepSampler:
        assert self.backend.sampler
        return DeviceStepSampler(self.backend.sampler, self.output(0))

    def tokens(self) -> list[int]:
        assert self.backend.sampler
        self.backend.finish()
        self._has_ended = True
        return self.backend.sampler.tokens(self.rows)

    def logits(self, row: int) -> Floats:
        width = self.trace.outputs[0].width
        return self.backend.read_floats(self.output(0) + 4 * row * width, 1, width).ravel()

    def hidden(self) -> Floats:
        if hidden := self.backend.loaded.hidden:
            if not self._has_ended:  # the GPU idles meanwhile
                self.backend.finish()
            return hidden.rows[: self.rows]
        return self.backend.read_floats(self.output(-1), self.rows, self.trace.outputs[-1].width)

    def output(self, index: int) -> int:
        program = self.backend.loaded.steps[self.trace]
        return self.backend.steps.batch(self.trace, self.bucket)[program.outputs[index]]


class CudaBackend:
    """`host_slot_bytes` is the RAM behind the GPU's slots. A `cpu_share` of None is calibrated,
    and then checked while running. `cpu` holds the placement's streamed layers. It closes the
    `device`."""

    def __init__(
        self,
        placement: Placement,
        host_slot_bytes: int,
        *,
        device: "Device",
        threads: int,
        cpu_share: float | None,
        cpu: "CpuBackend | None" = None,
        graph_dedup: GraphDedup = "off",
        report: Callable[[str], None] = lambda line: None,
    ) -> None:
        self._device = device
        self.placement = placement
        self.launcher = Launcher(device, report)
        self.host: HostTier | None = None
        self.slots: ExpertSlots | None = None
        with ExitStack() as opened:
            opened.callback(device.close)
            self._load(opened, host_slot_bytes)
            if self.host and (cpu_share != 0 or self.host.serves_fetches):
                self.host.serve(threads if cpu_share != 0 else 0)
            self.streamed = None
            if cpu and self.loaded.overlays:
                self.streamed = StreamedLayers(cpu, self.loaded.overlays)
                self._pin(opened, cpu.loaded.context.weights.block())
            self._owned = opened.pop_all()
        self.stores = dict(self.loaded.context.stores)
        self.borrows_pages = bool(self.slots and self.slots.spare_pages)
        if self.slots and self.borrows_pages:
            take = self.loaded.buffers.on_new_pages = self.slots.take_pages
            self.stores |= {
                c: TakingStore(each, take) for c, each in self.stores.items() if c.paged
            }
        self.sampler: DeviceSampler | None = None  # only the last GPU has one
        if self.loaded.sampler:
            draws = self.loaded.buffers.draws
            self.sampler = DeviceSampler(self.launcher, self.loaded.sampler, draws)
        self.cpu_share = CpuShare(cpu_share if self.host else 0.0, threads)
        graphs, rows = Graphs(device, graph_dedup), buckets(placement.capacity.step_rows)
        self.steps = StepGraphs(self.launcher, graphs, rows, self.loaded, self.slots, self.sampler)
        self.short_prompts = ShortPrompts(placement.capacity)
        self._caught_up = device.new_event()
        self.inputs_sent = device.new_event()
        self.chunks_done = [device.new_event() for _ in range(CHUNKS_IN_FLIGHT)]
        self._prefill: CudaPrefill | None = None

    def prepare(self) -> None:
        """Compile every kernel side by side, and capture the graphs, before the first request."""
        self._device.bind()
        self.launcher.record(self._everything)
        if self.slots:
            self.slots.stop_streaming()
        if not self.cpu_share.is_calibrated:
            self.cpu_share.calibrate(self)
        stage, steps = self.placement.stage, self.steps
        traces = filter(None, (stage.step, stage.mtp_step))
        for trace, rows, share in product(traces, steps.buckets, self.cpu_share.candidates):
            steps.capture(trace, rows, share)
        for trace, rows in product(filter(None, [stage.mtp_catch_up]), steps.buckets):
            steps.capture(trace, rows, 0.0)
        if steps.graphs.dedup != "off":
            self.launcher.report(steps.graphs.describe())

    def start_step(
        self,
        trace: Trace,
        spans: Sequence[Span],
        inputs: Inputs,
        draws: Sequence[SamplingMetadata],
    ) -> CudaStep:
        self._device.bind()
        rows = self.steps.bucket(len(draws))
        if self._prefill:
            self._prefill.settle()
        self.loaded.buffers.write(
            self.loaded.steps[trace], spans, inputs, draws, rows, self._age(1)
        )
        if self.slots:
            self.slots.stop_streaming()
        share = self.cpu_share.begin_step((trace, rows), in_prefill=bool(self._prefill))
        if self.host and (share or self.host.serves_fetches):
            self.host.wake()
        self.steps.start(trace, rows, share)
        step = CudaStep(self, trace, len(draws), rows)
        if self.sampler:
            self.sampler.follow(step.output(0), draws)
        return step

    def begin_prefill(self, span: Span, longest_chunk: int) -> CudaPrefill:
        self._device.bind()
        clock, share = self._age(min(span.length, PROMPT_AGEING_TOKENS)), 0.0
        # The CPU's experts get no slot, so each further chunk would miss them again.
        if self.host and span.length <= min(longest_chunk, self.host.assist_rows):
            share = self.cpu_share.of_prompts
        short_rows = None
        if not (self.host or self.streamed) and span.length <= longest_chunk:
            short_rows = self.short_prompts.rows_for(span.length)
        prefill = CudaPrefill(self, span, longest_chunk, self._pool_end, clock, share, short_rows)
        self._prefill = prefill
        if self.slots:
            self.slots.take_pages(span.pages[: ceil_div(span.end, PAGE_TOKENS)])
            self.slots.lend(prefill.address)
        prefill.upload_rows()
        if self.host and prefill.waits_for_host:
            self.host.wake()
        return prefill

    def end_prefill(self) -> None:
        self._prefill = None
        if self.streamed:
            self.streamed.end_pass()
        if self.slots:
            self.slots.take_back()
        self.finish()

    def write_caches(self, trace: Trace, spans: Sequence[Span], inputs: Inputs) -> None:
        self._device.bind()
        rows = self.steps.bucket(sum(span.length for span in spans))
        self._device.await_event(self._caught_up)  # until then its inputs are being read
        self.loaded.buffers_of(trace).write(self.loaded.steps[trace], spans, inputs, (), rows, 0)
        self.steps.start(trace, rows, 0.0)
        self._device.record(self._caught_up)

    def borrow_pages(self, pages: Sequence[int]) -> None:
        """Experts may use these KV pages until they are next written."""
        assert self.slots
        self._device.bind()
        if self.slots.borrow_pages(pages):
            self.loaded.buffers.forget_pages()

    def finish(self) -> None:
        """Wait for the GPU, and raise what went wrong meanwhile."""
        self._device.synchronize()
        self.cpu_share.end_step()
        if self.host and not self._prefill:
            self.host.rest()
        if self.slots:
            self.slots.check()

    def read_floats(self, address: int, rows: int, width: int) -> Floats:
        self.finish()
        data = self._device.download(address, 4 * rows * width)
        return data.view(np.float32).reshape(rows, width)

    def counters(self) -> TierCounters:
        self._device.bind()
        return self.slots.counters() if self.slots else TierCounters()

    def residency(self) -> dict[int, NDArray[np.uint8]]:
        self._device.bind()
        return self.slots.residency() if self.slots else {}

    def peak_bytes(self) -> int | None:
        """Nothing is freed before `close`, so the present figure is also the peak."""
        return process_gpu_bytes()

    def profile_step(self, run: Callable[[], None]) -> list[Lap]:
        """Time each kernel of the steps that `run` causes."""
        self.steps.laps = []
        try:
            run()
            return self.steps.laps
        finally:
            self.steps.laps = None

    def close(self) -> None:
        self._owned.close()

    def _load(self, opened: ExitStack, host_slot_bytes: int) -> None:
        placement, moes = self.placement, self.placement.moes
        needs = footprint(placement)
        slot_bytes = min(placement.slot_bytes, needs.full_slot_bytes) // ALIGNMENT * ALIGNMENT
        arena = Arena(self._device, needs.fixed - needs.runtime + slot_bytes)
        self.loaded = loaded = Loaded(placement, arena)
        opened.callback(loaded.snapshot_ram.close, self._device)
        pool_bytes = slot_bytes if moes else loaded.lendable
        pool = arena.take(pool_bytes)
        self._pool_end = pool + pool_bytes
        if loaded.tables:
            staging, spare = None, pool_bytes - loaded.lendable
            if spare < full_bytes(moes):
                self.host = HostTier(self._device, placement, host_slot_bytes, self.launcher.report)
                opened.callback(self._close_host, self.host)
                nbytes = prefetch.staging_bytes(moes)
                if 0 < nbytes <= spare - least_bytes(moes):
                    staging, pool = pool, pool + nbytes
            layout = cut_slots(moes, self._pool_end - pool, loaded.lendable)
            self.slots = ExpertSlots(
                self.launcher,
                arena,
                loaded.tables,
                moes,
                layout,
                pool,
                self.host,
                staging,
                placement.capacity.pages,
            )
        arena.load()
        self._device.synchronize()

    def _close_host(self, host: HostTier) -> None:
        with ExitStack() as closing:
            closing.callback(host.close)
            self._device.bind()
            self._device.synchronize_all()

    def _pin(self, opened: ExitStack, block: Bytes) -> None:
        """If the driver refuses, copies from the block are only slower."""
        if self._device.pin(block.ctypes.data, block.nbytes, read_only=False) is not None:
            opened.callback(self._device.unpin, block.ctypes.data)
            opened.callback(self._device.synchronize_all)
            opened.callback(self._device.bind)

    def _everything(self) -> None:
        """Launch every kernel that a request may need."""
        for trace in self.loaded.steps:
            for rows in self.steps.buckets:
                self.steps.launch(trace, rows, self.cpu_share.share)
        if self.sampler:
            self.sampler.rehearse()
        if self.slots:
            self.slots.rehearse()
        if not self.cpu_share.is_calibrated and self.placement.stage.step:
            self.steps.launch(self.placement.stage.step, 1, 1.0)
        # A long chunk may take its experts in waves, and a short one's attention is never sparse.
        longest = Span(0, self.placement.capacity.pass_tokens, (), 0)
        chunk = min(self.placement.capacity.chunk, longest.length)
        prefill = CudaPrefill(self, longest, chunk, self._pool_end, 0)
        short = short_prompt_tokens(self.launcher.target)
        lengths = 1, min(short, chunk), min(short + 1, chunk), chunk
        for trace, tokens in product(self.loaded.prefills, lengths):
            prefill.launch(trace, Span(0, tokens, (), 0), {})
        last = Span(self.placement.capacity.context - 1, 1, (), 0)  # whose keys are split
        prefill = CudaPrefill(self, last, 1, self._pool_end, 0)
        for trace in self.loaded.prefills:
            prefill.launch(trace, last, {})

    def _age(self, tokens: int) -> int:
        return self.slots.age(tokens) if self.slots else 0
