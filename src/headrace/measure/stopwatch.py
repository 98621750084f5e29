"""Timing a backend's work: every call of a step on a CPU, and a few steps' kernels on a GPU."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from headrace.backends.protocol import Lap, Span, Step
from headrace.layers.trace import Trace


class Stopwatch:
    def __init__(self) -> None:
        self.laps: list[tuple[float, Lap]] = []  # each with the moment it ended
        self.kernels: list[Lap] = []
        self.time_kernels_from: int | None = None  # a position in the sequence

    def wrap(self, backend: Any) -> Any:
        if hasattr(backend, "profile_step"):
            return _TimedKernels(backend, self)
        backend.on_lap = lambda lap: self.laps.append((perf_counter(), lap))
        return backend


class _TimedKernels:
    def __init__(self, backend: Any, stopwatch: Stopwatch) -> None:
        self._backend = backend
        self._stopwatch = stopwatch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def start_step(self, trace: Trace, spans: Sequence[Span], *rest: Any) -> Step:
        steps: list[Step] = []

        def run() -> None:
            steps.append(self._backend.start_step(trace, spans, *rest))

        first = self._stopwatch.time_kernels_from
        if first is None or spans[0].start < first:
            run()
        else:
            self._stopwatch.kernels += self._backend.profile_step(run)
        return steps[0]
