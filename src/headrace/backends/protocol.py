"""The operations every backend provides. One thread at a time may call a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from headrace.arrays import Floats
from headrace.backends.blocks import (
    MLP,
    Attention,
    Embedding,
    GatedDeltaNet,
    LMHead,
    MoE,
    Projection,
)
from headrace.backends.sampling import SamplingMetadata, StepSampler
from headrace.checkpoint.tensor import Tensor

# A backend's own handle on some spans and their residual stream, one row per token.
Batch = Any
# A backend's own intermediate result, valid only as the input of the next operation.
Activations = Any


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, at positions `start` to `start + length`.

    Position p lives in page `pages[p // PAGE_TOKENS]`. Recurrent state is read from slot `state`
    (as zeros when `start` is 0) and written back there. With a `trail`, the state after token i
    goes to slot `trail[i]` instead, so that the engine can go back to any of them.
    """

    start: int
    length: int
    pages: Sequence[int]
    state: int
    trail: Sequence[int] = ()


class Operations(Protocol):
    """What a layer is written in. The `add_` operations add `scale` times their result to the
    batch's residual stream."""

    def project(self, batch: Batch, projection: Projection) -> Activations: ...

    def attend(self, batch: Batch, block: Attention, projected: Activations) -> Activations:
        """Append keys and values to the block's pages; return the gated heads."""

    def delta_rule(self, batch: Batch, block: GatedDeltaNet, projected: Activations) -> Activations:
        """Advance the block's recurrent state; return the normalised, gated heads."""

    def add_projection(
        self, batch: Batch, matrix: Tensor, inputs: Activations, scale: float
    ) -> None: ...

    def add_feed_forward(self, batch: Batch, block: MLP, scale: float) -> None: ...

    def add_mixture(self, batch: Batch, block: MoE, scale: float) -> None: ...


class Step(Protocol):
    """A step that may still be running. Its results last until the backend is next used."""

    @property
    def sampler(self) -> StepSampler: ...

    def tokens(self) -> list[int]:
        """Wait, and return each row's drawn token, or NOT_FINITE."""

    def logits(self, row: int) -> Floats: ...

    def hidden(self) -> Floats:
        """The residual stream that the head read, [rows, hidden]."""


class Backend(Operations, Protocol):
    def start_step(
        self,
        spans: Sequence[Span],
        hidden: Floats,
        forward: Callable[[Batch], None],
        head: LMHead,
        draws: Sequence[SamplingMetadata],
    ) -> Step:
        """Run `forward` and `head` on a few rows, and draw a token for each row.

        A backend may record `forward` once and replay it, so pass the same object each time.
        Steps may come between the pieces of a prompt.
        """

    def begin_prompt(self, prompt: Span, longest_piece: int) -> None:
        """Make room for the residual stream of at most `window` tokens. One prompt at a time.

        All its pieces pass a layer, in order, before any is read or starts the next layer.
        """

    def batch(self, spans: Sequence[Span], hidden: Floats) -> Batch:
        """A piece of the open prompt (one span), which lasts until `end_prompt`.

        A host backend also takes a step's spans, to run its layers ahead of the GPU's.
        """

    def end_piece(self, batch: Batch) -> None:
        """Called after each layer of a prompt's piece, before any other batch is touched."""

    def end_prompt(self) -> None:
        """Give back what `begin_prompt` took; also after a failure or a cancellation."""

    def read_hidden(self, batch: Batch) -> Floats: ...

    def logits(self, batch: Batch, head: LMHead, rows: range) -> Floats: ...

    def copy_state(self, block: GatedDeltaNet, source: int, target: int) -> None: ...

    def copy_page(self, source: int, target: int) -> None:
        """Copy one page of every attention block."""

    def close(self) -> None: ...


class HostBackend(Backend, Protocol):
    """A backend on the CPU. It always runs the first layers, if only the embedding."""

    def embed(self, embedding: Embedding, tokens: Sequence[int]) -> Floats:
        """The rows are read from the file, so the table takes no memory."""
