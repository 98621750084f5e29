"""Prefill as a resumable job. A window of the prompt passes through one layer at a time, in
pieces, so that each layer's experts are fetched once per window rather than once per piece."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import pairwise

import numpy as np

from headrace.arrays import Floats
from headrace.backends.blocks import GatedDeltaNet
from headrace.backends.protocol import Batch, Span
from headrace.backends.sampling import logprobs_of
from headrace.engine.model_runner import ModelRunner, Stage, remember
from headrace.engine.request_state import RequestState
from headrace.engine.requests import PromptScores
from headrace.engine.sampling.sampler import not_finite_error
from headrace.engine.speculative.mtp import MtpDrafter

# Logits of a prompt are taken about this many at a time, to keep them out of the memory plan.
_LOGITS_AT_ONCE = 2**21


def cut(start: int, end: int, longest: int, also_at: Iterable[int] = ()) -> list[tuple[int, int]]:
    cuts = {*range(start, end, longest), end, *(at for at in also_at if start < at < end)}
    return list(pairwise(sorted(cuts)))


class PrefillJob:
    """Brings a sequence up to its last token, which is left for an ordinary step."""

    def __init__(
        self,
        runner: ModelRunner,
        mtp: MtpDrafter | None,
        generation: RequestState,
        longest_pass: int,
        publish: Callable[[RequestState], None],
        report: Callable[[PromptScores], None],
    ) -> None:
        self.generation = generation
        self._runner = runner
        self._mtp = mtp
        output_is_read = generation.owes_scores or mtp is not None
        self._unread_layer = None if output_is_read else runner.model.layers[-1]
        self._longest_pass = longest_pass
        self._publish = publish
        self._report = report
        self._tokens = len(generation.tokens) - 1 - generation.computed
        self.tokens_done = 0.0  # a token counts by the share of the layers it has passed
        self._pieces = self._run()

    @property
    def fraction(self) -> float:
        return min(1.0, self.tokens_done / self._tokens)

    def advance(self) -> bool:
        """Run one piece. False once there are none left."""
        return next(self._pieces, False) is None

    def close(self) -> None:
        self._pieces.close()

    def _run(self) -> Generator[None, None, None]:
        generation, window = self.generation, self._longest_pass
        for start, end in cut(generation.computed, len(generation.tokens) - 1, window):
            yield from self._run_window(start, end)
            generation.computed = end
            self._publish(generation)

    def _run_window(self, start: int, end: int) -> Iterator[None]:
        generation, runner = self.generation, self._runner
        pages, state = generation.pages, generation.state
        cuts = cut(start, end, runner.capacity.chunk, generation.snapshots)
        pieces = [Span(first, last - first, pages, state) for first, last in cuts]
        hidden: Iterator[Floats] = (runner.embed(generation.tokens[a:b]) for a, b in cuts)
        with ExitStack() as open_prompts:
            for stage in runner.stages:
                backend = stage.backend
                open_prompts.callback(backend.end_prompt)
                whole = Span(start, end - start, pages, state)
                backend.begin_prompt(whole, max(piece.length for piece in pieces))
                batches = yield from self._run_stage(stage, pieces, hidden)
                hidden = map(backend.read_hidden, batches)
            for piece, batch in zip(pieces, batches, strict=True):
                if generation.owes_scores:
                    yield from self._score(piece, batch)
                if self._mtp:
                    self._mtp.read_piece(generation, piece, batch)
                    yield

    def _run_stage(
        self, stage: Stage, pieces: list[Span], hidden: Iterator[Floats]
    ) -> Generator[None, None, list[Batch]]:
        backend, snapshots = stage.backend, self.generation.snapshots
        batches: list[Batch] = []
        for layer in stage.layers:
            for index, piece in enumerate(pieces):
                # Made only now, so that embedding one piece overlaps the GPU's work on another.
                if index == len(batches):
                    batches.append(backend.batch([piece], next(hidden)))
                if layer is self._unread_layer:
                    remember(backend, layer.mixer, batches[index])
                else:
                    layer.forward(backend, batches[index])
                backend.end_piece(batches[index])
                slot = snapshots.get(piece.start + piece.length)
                if slot is not None and isinstance(layer.mixer, GatedDeltaNet):
                    backend.copy_state(layer.mixer, piece.state, slot)
                self.tokens_done += piece.length / len(self._runner.model.layers)
                yield
        if not stage.layers:  # a GPU may hold only the head
            batches = [backend.batch([piece], next(hidden)) for piece in pieces]
        return batches

    def _score(self, piece: Span, batch: Batch) -> Iterator[None]:
        generation, model = self.generation, self._runner.model
        request = generation.request
        at_once = max(1, _LOGITS_AT_ONCE // model.vocabulary_size)
        first = max(generation.scored, piece.start)
        for start, end in cut(first, max(first, piece.start + piece.length), at_once):
            rows = range(start - piece.start, end - piece.start)
            logits = self._runner.last.backend.logits(batch, model.head, rows)
            if not np.isfinite(logits.max(axis=1)).all():
                raise not_finite_error()
            logprobs = None
            if request.prompt_logprobs is not None:
                logprobs = tuple(
                    logprobs_of(row, token, request.prompt_logprobs)
                    for row, token in zip(
                        logits, generation.tokens[start + 1 : end + 1], strict=True
                    )
                )
            kept = logits.copy() if request.keep_prompt_logits else None
            self._report(PromptScores(start + 1, logprobs, kept))
            generation.scored = end
            yield
