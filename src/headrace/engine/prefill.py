"""Prefill as a resumable job. Each pass takes part of the prompt through one layer at a time, in
chunks, so that each layer's experts are fetched once a pass rather than once a chunk. With several
GPUs a pass has parts, which follow one another from GPU to GPU."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import pairwise, starmap

import numpy as np

from headrace.arrays import Floats
from headrace.backends.protocol import Backend, Prefill, Span
from headrace.backends.sampling import logprobs_of
from headrace.engine.model_runner import ModelRunner
from headrace.engine.pipeline import Place, pipelined
from headrace.engine.request_state import RequestState
from headrace.engine.requests import PromptScores
from headrace.engine.sampling.sampler import not_finite_error
from headrace.engine.speculative.mtp import MtpDrafter
from headrace.layers.trace import Stage, Trace
from headrace.vision.images import Image

# Logits of a prompt are taken about this many at a time, to keep them out of the memory plan.
_LOGITS_AT_ONCE = 2**21


def cut(start: int, end: int, longest: int) -> list[tuple[int, int]]:
    return list(pairwise([*range(start, end, longest), end]))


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
        self._longest_pass = longest_pass
        self._publish = publish
        self._report = report
        self._tokens = len(generation.tokens) - 1 - generation.computed
        self.tokens_done = 0.0  # a token counts by the share of the layers it has passed
        self.longest_chunk = runner.capacity.chunk  # on a CPU, it may be lowered at any time
        self.awaits_tower = False
        self._encoded: dict[Image, Floats] = {}  # the latest, which may reach into the next chunk
        self._chunks = self._run()

    @property
    def fraction(self) -> float:
        return min(1.0, self.tokens_done / self._tokens)

    @property
    def tokens_left(self) -> int:
        return self._tokens - int(self.tokens_done)

    def advance(self) -> bool:
        """Run one chunk through one layer. False once there are none left."""
        return next(self._chunks, False) is None

    def close(self) -> None:
        self._chunks.close()

    def _run(self) -> Generator[None, None, None]:
        generation, longest = self.generation, self._longest_pass
        for start, end in cut(generation.computed, len(generation.tokens) - 1, longest):
            stages = self._runner.prefill_stages(end - start)
            parts = cut(start, end, self._runner.capacity.pass_tokens)
            yield from pipelined(partial(self._run_part, stages, *part) for part in parts)
            generation.computed = end
            self._publish(generation)

    def _run_part(
        self, stages: list[tuple[Backend, Stage]], start: int, end: int, place: Place
    ) -> Generator[None, None, None]:
        chunks = [self._span(*bounds) for bounds in cut(start, end, self._runner.capacity.chunk)]
        with ExitStack() as opened:
            before = None
            for index, (backend, stage) in enumerate(stages):
                place.stage, place.done = index, 0.0
                if place.is_blocked:
                    yield
                handing_on = opened.enter_context(opened.pop_all())
                prefill = backend.begin_prefill(self._span(start, end), chunks[0].length)
                opened.enter_context(closing(prefill))
                layers = list(stage.layers)
                if stage.last_writes and not self.generation.owes_scores:
                    layers[-1] = stage.last_writes
                for count, layer in enumerate(layers, 1):
                    yield from self._run_layer(prefill, layer, chunks, before)
                    handing_on.close()
                    before, place.held, place.done = None, index, count / len(layers)
                before = prefill
            for chunk in chunks:
                if self.generation.owes_scores and stage.head:
                    yield from self._score(prefill, stage.head, chunk)
                if self._mtp:
                    self._mtp.read_chunk(self.generation, prefill, chunk)
                    yield

    def _run_layer(
        self, prefill: Prefill, layer: Trace, chunks: list[Span], before: Prefill | None
    ) -> Iterator[None]:
        runner, text = self._runner, self.generation.tokens
        for chunk in self._shortened(chunks):
            # Read only now, so that it overlaps the GPU's work on the chunk before.
            room = None if layer.input else prefill.room_for_embeddings(chunk.length)
            inputs = runner.lookups(layer, text[chunk.start : chunk.end], [chunk], [text], room)
            if chunk.images and layer.input is None:
                yield from self._insert_images(chunk, inputs[layer.lookups[0]])
            if before and layer.input:
                inputs[layer.input] = before.read(chunk)
            prefill.run(layer, chunk, inputs)
            self.tokens_done += chunk.length / len(runner.model.layers)
            yield

    def _shortened(self, chunks: list[Span]) -> Iterator[Span]:
        for chunk in chunks:
            if chunk.length <= self.longest_chunk:
                yield chunk
            else:
                yield from starmap(self._span, cut(chunk.start, chunk.end, self.longest_chunk))

    def _insert_images(self, chunk: Span, embeddings: Floats) -> Iterator[None]:
        """The tower runs only now, so an image in the prefix cache costs nothing."""
        assert self._runner.encoder
        for first, image in chunk.images:
            start, end = max(first, chunk.start), min(first + image.tokens, chunk.end)
            if start >= end:
                continue
            if image not in self._encoded:
                self._encoded, self.awaits_tower = {}, True
                self._encoded[image] = yield from self._runner.encoder.encode(image)
                self.awaits_tower = False
            own = slice(start - first, end - first)
            embeddings[start - chunk.start : end - chunk.start] = self._encoded[image][own]

    def _span(self, start: int, end: int) -> Span:
        generation = self.generation
        snapshots = [(at, slot) for at, slot in generation.snapshots.items() if start < at <= end]
        return replace(generation.span(start, end - start), snapshots=snapshots)

    def _score(self, prefill: Prefill, head: Trace, chunk: Span) -> Iterator[None]:
        generation, request = self.generation, self.generation.request
        at_once = max(1, _LOGITS_AT_ONCE // head.outputs[0].width)
        first = max(generation.scored, chunk.start)
        for start, end in cut(first, max(first, chunk.end), at_once):
            logits = prefill.logits(head, start, end)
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
