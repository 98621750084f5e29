"""Drafts from a checkpoint's multi-token prediction block.

The block's row at position p reads the model's hidden state at p and the token at p + 1. It
keeps its keys and values in the sequence's own pages, so it shares them through the prefix cache.
It lags behind the model: a first draft reads the rows that have gathered, and while nothing is
drafted they go through its cache writes alone, many at a time.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from headrace.arrays import Floats
from headrace.backends.protocol import Inputs, Prefill, Span, Step
from headrace.backends.sampling import GREEDY
from headrace.engine.model_runner import ModelRunner
from headrace.engine.request_state import RequestState
from headrace.layers.trace import Trace


class _Rows(NamedTuple):
    span: Span
    hidden: list[Floats]
    tokens: list[int]


class _Started(NamedTuple):
    step: Step
    spans: list[Span]
    drafts: dict[RequestState, list[int]]


class MtpDrafter:
    """Runs the block on the runner's last backend."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._rows = runner.capacity.step_rows
        self._backend, stage = runner.stages[-1]
        assert stage.mtp_step and stage.mtp_writes and stage.mtp_catch_up
        self._step, self._writes = stage.mtp_step, stage.mtp_writes
        self._catch_up = stage.mtp_catch_up
        self._started: _Started | None = None

    def read_chunk(self, generation: RequestState, prefill: Prefill, chunk: Span) -> None:
        """Take note of a chunk of a prompt that has passed the model's last layer."""
        following = generation.tokens[chunk.start + 1 : chunk.end + 1]
        prefill.run(self._writes, chunk, self._runner.lookups(self._writes, following))

    def read_step(
        self, generations: Sequence[RequestState], spans: Sequence[Span], hidden: Floats
    ) -> None:
        row = 0
        for generation, span in zip(generations, spans, strict=True):
            generation.undrafted.extend(hidden[row : row + generation.computed - span.start])
            row += span.length

    def keep_up(self, generations: Sequence[RequestState], *, drafts_next: bool) -> None:
        """Catch up if the rows fill a step, or would pass through the head in a first draft."""
        waiting = sum(len(each.undrafted) for each in generations)
        if waiting and (drafts_next or waiting + len(generations) > self._rows):
            self.catch_up(generations)

    def catch_up(self, generations: Iterable[RequestState], leave: int = 0) -> None:
        batch, room = [], self._rows
        for generation in generations:
            while (count := min(len(generation.undrafted) - leave, room)) > 0:
                batch.append(_take_rows(generation, count))
                if not (room := room - count):
                    self._write(batch)
                    batch, room = [], self._rows
        if batch:
            self._write(batch)

    def start(self, counts: Mapping[RequestState, int]) -> dict[RequestState, list[int]]:
        """So many drafts for each sequence, which are zeros until `finish`. Each step of the block
        serves them all."""
        if sum(len(each.undrafted) for each in counts) > self._rows:
            self.catch_up(counts, leave=1)
        batch = [_take_rows(each, len(each.undrafted)) for each in counts]
        spans = [rows.span for rows in batch]
        draws = [GREEDY] * sum(span.length for span in spans)
        step = self._backend.start_step(self._step, spans, self._joined(self._step, batch), draws)
        drafts = {generation: [0] * count for generation, count in counts.items()}
        self._started = _Started(step, spans, drafts)
        return drafts

    def finish(self) -> None:
        """A GPU idles between two of the block's steps, so each is planned during the last."""
        if not self._started:
            return
        (step, spans, drafts), self._started = self._started, None
        for depth in range(max(map(len, drafts.values()))):
            ends = accumulate(span.length for span in spans)
            places = [*zip(drafts.items(), spans, (end - 1 for end in ends), strict=True)]
            going_on = [place for place in places if len(place[0][1]) > depth + 1]
            drafts = dict(item for item, _, _ in going_on)
            spans = [generation.span(span.end, 1) for (generation, _), span, _ in going_on]
            rows, draws = [row for _, _, row in going_on], [GREEDY] * len(going_on)
            # Where the block's logits are not finite, any token will do for a draft.
            drawn = [max(token, 0) for token in step.tokens()]
            if going_on:
                inputs = self._inputs(self._step, step.hidden()[rows], [drawn[row] for row in rows])
                step = self._backend.start_step(self._step, spans, inputs, draws)
            for (_, own), _, row in places:
                own[depth] = drawn[row]

    def _write(self, batch: Sequence[_Rows]) -> None:
        spans = [rows.span for rows in batch]
        self._backend.write_caches(self._catch_up, spans, self._joined(self._catch_up, batch))

    def _joined(self, trace: Trace, batch: Sequence[_Rows]) -> Inputs:
        hidden = np.array([row for rows in batch for row in rows.hidden])
        return self._inputs(trace, hidden, [token for rows in batch for token in rows.tokens])

    def _inputs(self, trace: Trace, hidden: Floats, tokens: list[int]) -> Inputs:
        assert trace.input
        return {trace.input: hidden, **self._runner.lookups(trace, tokens)}


def _take_rows(generation: RequestState, count: int) -> _Rows:
    start = generation.computed - len(generation.undrafted)
    hidden = generation.undrafted[:count]
    del generation.undrafted[:count]
    # A request that drew no token has none after its last row, and any will do for a draft.
    following = [*generation.tokens[start + 1 : start + 1 + count], 0][:count]
    return _Rows(generation.span(start, count), hidden, following)
