"""What every backend provides. One thread at a time may call a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from headrace.arrays import Bytes, Floats, Ints
from headrace.backends.placement import Placement
from headrace.backends.sampling import SamplingMetadata, StepSampler
from headrace.layers.caches import CacheSpec
from headrace.layers.ops import Embedding
from headrace.layers.trace import Trace
from headrace.layers.values import Value
from headrace.vision.images import PlacedImage, rotary_positions

# The rows of a trace's lookups, and of its input unless the backend has them already.
Inputs = Mapping[Value, Floats]


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, at positions `start` to `start + length`.

    Position p lives in page `pages[p // PAGE_TOKENS]`. Windows and recurrent state live in slot
    `state`, which is taken as empty when `start` is 0.

    In a step with a `trail`, the recurrent state after token i goes to slot `trail[i]` instead, so
    that the engine can go back to any of them. In a prompt, each (position, slot) of `snapshots`
    gets a copy of the sequence's slot as it is before that position. A GPU's step does the same
    for recurrent state, at positions before the span's end.

    `images` are all of the sequence's. They change rotary positions, and nothing else.
    """

    start: int
    length: int
    pages: Sequence[int]
    state: int
    trail: Sequence[int] = ()
    snapshots: Sequence[tuple[int, int]] = ()
    images: Sequence[PlacedImage] = ()

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def rotary(self) -> Ints:
        """[token, axis]."""
        return rotary_positions(self.images, self.start, self.end)


class Lap(NamedTuple):
    """The time of one kernel, and the least traffic that it causes if that is known."""

    label: str
    seconds: float
    nbytes: float | None = None


class CacheStore(Protocol):
    """One cache's pages or state slots. Exported units are laid out as `backends/caches.py`
    says, so any backend can import them."""

    def copy(self, source: int, target: int) -> None: ...

    def export(self, unit: int) -> Bytes: ...

    def import_(self, unit: int, data: Bytes) -> None: ...


class Step(Protocol):
    """A step that may still be running. Its results last until the backend is next used."""

    @property
    def sampler(self) -> StepSampler: ...

    def tokens(self) -> list[int]:
        """Wait, and return each row's drawn token, or NOT_FINITE."""

    def logits(self, row: int) -> Floats: ...

    def hidden(self) -> Floats:
        """The trace's last output, which an MTP block or the next GPU reads."""


class Prefill(Protocol):
    """One pass over part of a prompt. It keeps each chunk's stream from one layer to the next.

    All chunks pass a layer, in order, before any starts the next. Steps may come in between.
    """

    def room_for_embeddings(self, tokens: int) -> Floats | None:
        """Where `run` reads the next chunk's fastest, if that matters."""

    def run(self, trace: Trace, chunk: Span, inputs: Inputs) -> None:
        """The trace's output, if it has one, becomes the chunk's stream."""

    def read(self, chunk: Span) -> Floats: ...

    def logits(self, head: Trace, start: int, end: int) -> Floats:
        """Of these positions, once they have passed the last layer."""

    def close(self) -> None:
        """Give back what the pass took; also after a failure or a cancellation."""


class Backend(Protocol):
    """Runs the traces of its placement's stage."""

    @property
    def placement(self) -> Placement: ...

    @property
    def stores(self) -> Mapping[CacheSpec, CacheStore]: ...

    def start_step(
        self,
        trace: Trace,
        spans: Sequence[Span],
        inputs: Inputs,
        draws: Sequence[SamplingMetadata],
    ) -> Step:
        """Run a trace on a few rows. If it ends in logits, draw a token for each."""

    def write_caches(self, trace: Trace, spans: Sequence[Span], inputs: Inputs) -> None:
        """Run a trace without outputs on a few rows. A GPU queues it behind a running step, whose
        results it leaves alone."""

    def begin_prefill(self, span: Span, longest_chunk: int) -> Prefill:
        """Of at most the capacity's `pass_tokens`. A GPU has one at a time. On a host, one of a
        single chunk may come in between."""

    def close(self) -> None: ...


class HostBackend(Backend, Protocol):
    """A backend on the CPU. It runs the first layers, if any, and every lookup."""

    def lookup(
        self, embedding: Embedding, tokens: Sequence[int], out: Floats | None = None
    ) -> Floats:
        """`out` is memory that it may use for the result."""

    def forward(self, trace: Trace, spans: Sequence[Span], inputs: Inputs) -> Floats:
        """Run a step's layers ahead of the GPU's."""
