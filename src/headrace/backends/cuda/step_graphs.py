"""A stage's steps as CUDA graphs, one for each trace, number of rows and CPU share."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from functools import cached_property, partial

from headrace.backends.cuda.batch import DeviceBatch
from headrace.backends.cuda.loaded import Loaded
from headrace.backends.cuda.offload.expert_slots import ExpertSlots
from headrace.backends.cuda.ops.sampling.launch import DeviceSampler
from headrace.backends.cuda.runtime.graphs import Graphs
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.runtime.timeline import Timeline
from headrace.backends.protocol import Lap
from headrace.layers.trace import Trace


class StepGraphs:
    """`buckets` are the numbers of rows."""

    def __init__(
        self,
        launcher: Launcher,
        graphs: Graphs,
        buckets: list[int],
        loaded: Loaded,
        slots: ExpertSlots | None,
        sampler: DeviceSampler | None,
    ) -> None:
        self.graphs, self.buckets = graphs, buckets
        self._launcher, self._loaded, self._slots, self._sampler = launcher, loaded, slots, sampler
        self.stages_guesses = True
        self.laps: list[Lap] | None = None  # while it is a list, each kernel is timed

    def bucket(self, rows: int) -> int:
        return self.buckets[bisect_left(self.buckets, rows)]

    def batch(self, trace: Trace, rows: int, cpu_share: float = 0.0) -> DeviceBatch:
        buffers = self._loaded.buffers_of(trace)
        return DeviceBatch(
            launcher=self._launcher,
            tokens=rows,
            padded_tokens=rows,
            rows=buffers.rows,
            page_table=buffers.page_table,
            clock=buffers.clock,
            workspace=buffers.workspace,
            external=buffers.addresses(self._loaded.steps[trace], rows),
            slots=self._slots,
            cpu_share=cpu_share,
            prefetches=self._can_prefetch(trace),
        )

    def launch(self, trace: Trace, rows: int, cpu_share: float) -> None:
        """A graph's kernels, one by one."""
        program, batch = self._loaded.steps[trace], self.batch(trace, rows, cpu_share)
        for kernel in program.kernels:
            kernel(batch)
        if self._loaded.hidden and len(program.outputs) > 1:
            self._loaded.hidden.fill(batch, program.outputs[1])
        if self._sampler and program.outputs:
            self._sampler.draw(batch[program.outputs[0]], rows)

    def capture(self, trace: Trace, rows: int, cpu_share: float) -> Hashable:
        """The key of the step's graph."""
        key = trace, rows, cpu_share, self._slots and self._slots.link_bytes_per_second
        if key not in self.graphs:
            launcher, work = self._launcher, partial(self.launch, trace, rows, cpu_share)
            launcher.record(work)  # nothing can be loaded during a capture
            self.graphs.add(key, *launcher.capture(self._upload(trace, rows), work))
        return key

    def start(self, trace: Trace, rows: int, cpu_share: float) -> None:
        """On the inputs that have been written to the trace's buffers."""
        if self.laps is None:
            self.graphs.replay(self.capture(trace, rows, cpu_share))
            self._stage_guesses(trace)
        else:
            work = partial(self.launch, trace, rows, cpu_share)
            beside = partial(self._stage_guesses, trace)
            self.laps += self._timeline.run(self._upload(trace, rows), work, beside)

    def _can_prefetch(self, trace: Trace) -> bool:
        return bool(self._slots and self._slots.prefetcher) and len(trace.moes) > 1

    def _stage_guesses(self, trace: Trace) -> None:
        if self._slots and self.stages_guesses and self._can_prefetch(trace):
            self._slots.stage_guesses()

    def _upload(self, trace: Trace, rows: int) -> Callable[[], None]:
        return partial(self._loaded.buffers_of(trace).upload, self._loaded.steps[trace], rows)

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self._launcher)
