"""Backends wrapped so that their work is timed: by operation on a CPU, by kernel on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

from headrace.arrays import Floats
from headrace.backends.blocks import MLP, Attention, GatedDeltaNet, LMHead, MoE, Projection
from headrace.backends.placement import KvType
from headrace.backends.protocol import Activations, Batch, Span, Step
from headrace.backends.sampling import SamplingMetadata
from headrace.checkpoint.tensor import Tensor
from headrace.measure.traffic import dense_bytes

EXPERTS = "router and experts"

_KV_VALUE_BYTES: dict[KvType, int] = {"f16": 2, "q8": 1}
_STATE_VALUE_BYTES = 4

T = TypeVar("T")
Forward = Callable[[Batch], None]


@dataclass(frozen=True, slots=True)
class Lap:
    label: str
    seconds: float
    nbytes: float | None = None


class Stopwatch:
    def __init__(self, kv_type: KvType) -> None:
        self.kv_type = kv_type
        self.laps: list[tuple[float, Lap]] = []  # each with the moment it ended
        self.kernels: list[Lap] = []
        self.time_kernels_from: int | None = None  # a position in the sequence

    def wrap(self, backend: Any) -> Any:
        wrapper = _TimedKernels if hasattr(backend, "profile_step") else _TimedOperations
        return wrapper(backend, self)


class _Proxy:
    def __init__(self, backend: Any, stopwatch: Stopwatch) -> None:
        self._backend = backend
        self._stopwatch = stopwatch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


class _TimedKernels(_Proxy):
    def start_step(self, spans: Sequence[Span], *rest: Any) -> Step:
        steps: list[Step] = []

        def run() -> None:
            steps.append(self._backend.start_step(spans, *rest))
            steps[0].tokens()

        first = self._stopwatch.time_kernels_from
        if first is None or spans[0].start < first:
            step: Step = self._backend.start_step(spans, *rest)
            return step
        for kernel in self._backend.profile_step(run):
            self._stopwatch.kernels.append(Lap(kernel.label, kernel.seconds, kernel.nbytes))
        return steps[0]


class _TimedOperations(_Proxy):
    _spans: Sequence[Span] = ()

    def batch(self, spans: Sequence[Span], hidden: Floats) -> Batch:
        self._spans = spans
        return self._backend.batch(spans, hidden)

    def start_step(
        self,
        spans: Sequence[Span],
        hidden: Floats,
        forward: Forward,
        head: LMHead,
        draws: Sequence[SamplingMetadata],
    ) -> Step:
        self._spans = spans
        layers_ended = 0.0

        def layers(batch: Batch) -> None:
            nonlocal layers_ended
            forward(batch)
            layers_ended = perf_counter()

        step: Step = self._backend.start_step(spans, hidden, layers, head, draws)
        step.tokens()
        self._note(Lap("head and sampling", perf_counter() - layers_ended, dense_bytes(head)))
        return step

    def project(self, batch: Batch, projection: Projection) -> Activations:
        nbytes = sum(matrix.nbytes for matrix in projection.matrices)
        return self._time("input projections", nbytes, self._backend.project, batch, projection)

    def attend(self, batch: Batch, block: Attention, projected: Activations) -> Activations:
        tokens = sum(span.start + span.length for span in self._spans)
        values = 2 * tokens * block.kv_heads * block.head_dim
        nbytes = values * _KV_VALUE_BYTES[self._stopwatch.kv_type]
        return self._time("attention", nbytes, self._backend.attend, batch, block, projected)

    def delta_rule(self, batch: Batch, block: GatedDeltaNet, projected: Activations) -> Activations:
        values = len(self._spans) * block.value_heads * block.key_dim * block.value_dim
        nbytes = 2 * values * _STATE_VALUE_BYTES  # read, then written
        return self._time("delta rule", nbytes, self._backend.delta_rule, batch, block, projected)

    def add_projection(self, batch: Batch, matrix: Tensor, *rest: Any) -> None:
        add = self._backend.add_projection
        self._time("output projections", matrix.nbytes, add, batch, matrix, *rest)

    def add_feed_forward(self, batch: Batch, block: MLP, scale: float) -> None:
        add = self._backend.add_feed_forward
        self._time("feed-forward", dense_bytes(block), add, batch, block, scale)

    def add_mixture(self, batch: Batch, block: MoE, scale: float) -> None:
        waited, started = self._backend.store_wait_seconds, perf_counter()
        self._backend.add_mixture(batch, block, scale)
        seconds, waited = perf_counter() - started, self._backend.store_wait_seconds - waited
        self._note(Lap(EXPERTS, seconds - waited))
        self._note(Lap("wait for experts to be fetched", waited))

    def _time(self, label: str, nbytes: int, operation: Callable[..., T], *arguments: Any) -> T:
        started = perf_counter()
        result = operation(*arguments)
        self._note(Lap(label, perf_counter() - started, nbytes))
        return result

    def _note(self, lap: Lap) -> None:
        self._stopwatch.laps.append((perf_counter(), lap))
