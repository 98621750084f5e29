"""Timing a backend's work: every call of a step on a CPU, and on a GPU every step as a whole and a
few steps' kernels."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, TypeVar

from headrace.arrays import Floats
from headrace.backends.protocol import Lap, Span, Step
from headrace.layers.trace import Trace

T = TypeVar("T")


class Stopwatch:
    def __init__(self) -> None:
        # These two with the moment that each ended.
        self.laps: list[tuple[float, Lap]] = []
        self.gpu_seconds: list[tuple[float, float]] = []
        self.kernels: list[Lap] = []
        self.time_kernels_from: int | None = None  # a position in the sequence

    def wrap(self, backend: Any) -> Any:
        if hasattr(backend, "profile_step"):
            return _TimedGpu(backend, self)
        backend.on_lap = lambda lap: self.laps.append((perf_counter(), lap))
        return backend


class _TimedGpu:
    def __init__(self, backend: Any, stopwatch: Stopwatch) -> None:
        self._backend = backend
        self._stopwatch = stopwatch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def start_step(self, trace: Trace, spans: Sequence[Span], *rest: Any) -> Any:
        steps: list[Step] = []

        def run() -> None:
            steps.append(self._backend.start_step(trace, spans, *rest))

        first, started = self._stopwatch.time_kernels_from, perf_counter()
        if first is None or spans[0].start < first:
            run()
        else:
            self._stopwatch.kernels += self._backend.profile_step(run)
        return _TimedStep(steps[0], started, self._stopwatch)


class _TimedStep:
    """The last GPU's step ends with its tokens, and another's with the stream that it hands on."""

    def __init__(self, step: Step, started: float, stopwatch: Stopwatch) -> None:
        self._step = step
        self._started = started
        self._stopwatch = stopwatch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def tokens(self) -> list[int]:
        return self._await(self._step.tokens)

    def hidden(self) -> Floats:
        return self._await(self._step.hidden)

    def _await(self, read: Callable[[], T]) -> T:
        result, now = read(), perf_counter()
        self._stopwatch.gpu_seconds.append((now, now - self._started))
        return result
