"""The share of the missing experts that the CPU computes: given, or calibrated and then checked
while running."""

import time
from collections.abc import Hashable
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from headrace.arrays import Floats
from headrace.backends.cuda.offload import calibration
from headrace.backends.cuda.offload.share_trials import ShareTrials
from headrace.backends.protocol import Span
from headrace.backends.sampling import GREEDY
from headrace.experts.store import ExpertStore

if TYPE_CHECKING:
    from headrace.backends.cuda.backend import CudaBackend


class CpuShare:
    """A `share` of None is yet to be calibrated."""

    def __init__(self, share: float | None, threads: int) -> None:
        self.is_calibrated = share is not None
        self.share = share or 0.0
        self.rival: float | None = None
        self._threads = threads
        self._store: ExpertStore | None = None
        self._costs: calibration.MissCosts | None = None
        self._latest: ShareTrials | None = None
        self._trials: dict[Hashable, ShareTrials] = {}
        self._timed: tuple[ShareTrials, float] | None = None  # the running step, and its start

    @property
    def candidates(self) -> list[float]:
        """Each needs graphs of its own."""
        return [share for share in (self.share, self.rival) if share is not None]

    @property
    def of_prompts(self) -> float:
        """A prompt misses enough to keep both ways busy. It follows the steps off busy cores."""
        if self.rival is None or not self._costs:
            return self.share
        wins = self._latest.winner if self._latest else self.share
        return self._costs.balanced_share if wins else 0.0

    def begin_step(self, kind: Hashable, *, in_prefill: bool) -> float:
        """Steps of one `kind` are compared with each other."""
        if self.rival is None:
            return self.share
        if kind not in self._trials:
            self._trials[kind] = ShareTrials(self.share, self.rival)
        trials = self._latest = self._trials[kind]
        # Beside a prompt, a step first waits for the chunks ahead of it.
        self._timed = None if in_prefill else (trials, self._seconds_not_on_disk())
        return trials.share

    def end_step(self) -> None:
        """Call whenever the GPU has been waited for."""
        if self._timed:
            (trials, started), self._timed = self._timed, None
            trials.record(self._seconds_not_on_disk() - started)

    def calibrate(self, backend: "CudaBackend") -> None:
        """Times steps. They overwrite the first page and the first state."""
        trace, slots, host = backend.placement.stage.step, backend.slots, backend.host
        assert slots and host and trace
        store, values = host.store, backend.loaded.steps[trace].inputs
        *cuts, width = accumulate(value.width for value in values)
        self._store = store

        def step(row: Floats, share: float) -> calibration.Timed:
            self.share = share
            backend.steps.capture(trace, 1, share)
            inputs = dict(zip(values, np.hsplit(row, cuts), strict=True))
            before, started = slots.counters(), self._seconds_not_on_disk()
            backend.start_step(trace, [Span(0, 1, (0,), 0)], inputs, [GREEDY])
            backend.finish()
            seconds, counted = self._seconds_not_on_disk() - started, slots.counters() - before
            return calibration.Timed(seconds, counted.uses - counted.gpu_hits)

        gate = backend.placement.moes[0].experts.gate[0]
        link = calibration.link_class(slots.link_bandwidth())
        machine = backend.launcher.device.name, self._threads, link, slots.link_bytes_per_second
        setting = machine, store.mapped, gate.shape, gate.quant_type.name
        self.is_calibrated, self.rival = True, None
        self._trials.clear()
        self._latest = None
        backend.steps.stages_guesses = False  # the share is of the misses that nobody foresaw
        costs = self._costs = calibration.miss_costs(step, width, setting, in_ram=store.mapped)
        backend.steps.stages_guesses = True
        slots.empty()
        self.share = costs.best_share(slots.resident_share) if costs else 0.0
        if costs:
            self.rival = 0.0 if self.share else calibration.RIVAL_SHARE
            backend.launcher.report(costs.describe(self.share))

    def _seconds_not_on_disk(self) -> float:
        """Either share waits for the same reads, and a few of them would outweigh the rest."""
        assert self._store
        return time.perf_counter() - self._store.seconds().waiting
