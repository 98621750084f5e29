"""Drafts from a checkpoint's multi-token prediction block.

The block's row at position p reads the model's hidden state at p and the token at p + 1. It
keeps its keys and values in the sequence's own pages, so it shares them through the prefix cache.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from headrace.arrays import Floats
from headrace.backends.protocol import Prefill, Span, Step
from headrace.backends.sampling import GREEDY, NOT_FINITE
from headrace.engine.model_runner import ModelRunner
from headrace.engine.request_state import RequestState


class _Rows(NamedTuple):
    generation: RequestState
    start: int
    hidden: list[Floats]
    tokens: list[int]


class MtpDrafter:
    """Runs the block on the runner's last backend."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._backend, stage = runner.stages[-1]
        assert stage.mtp_step and stage.mtp_writes
        self._step, self._writes = stage.mtp_step, stage.mtp_writes

    def read_chunk(self, generation: RequestState, prefill: Prefill, chunk: Span) -> None:
        """Take note of a chunk of a prompt that has passed the model's last layer."""
        following = generation.tokens[chunk.start + 1 : chunk.end + 1]
        prefill.run(self._writes, chunk, self._runner.lookups(self._writes, following))

    def read_step(
        self, generations: Sequence[RequestState], spans: Sequence[Span], step: Step
    ) -> None:
        """Rows wait for the next draft, or until there are enough to fill a step."""
        hidden, row = step.hidden().copy(), 0
        for generation, span in zip(generations, spans, strict=True):
            generation.undrafted.extend(hidden[row : row + generation.computed - span.start])
            row += span.length
        for generation in generations:
            if len(generation.undrafted) > self._runner.capacity.step_rows:
                self.catch_up(generation, leave=1)

    def catch_up(self, generation: RequestState, leave: int = 0) -> None:
        while (count := len(generation.undrafted) - leave) > 0:
            rows = _take_rows(generation, min(count, self._runner.capacity.step_rows))
            self._start([rows]).tokens()

    def draft(self, counts: Mapping[RequestState, int]) -> dict[RequestState, list[int]]:
        """Up to so many drafts for each sequence. One step of the block serves them all."""
        drafts: dict[RequestState, list[int]] = {generation: [] for generation in counts}
        if sum(len(each.undrafted) for each in counts) > self._runner.capacity.step_rows:
            for generation in counts:
                self.catch_up(generation, leave=1)
        batch = [_take_rows(each, len(each.undrafted)) for each in counts if each.undrafted]
        while batch:
            step = self._start(batch)
            tokens, going_on = step.tokens(), {}
            for rows, end in zip(
                batch, accumulate(len(each.tokens) for each in batch), strict=True
            ):
                if tokens[end - 1] != NOT_FINITE:
                    drafts[rows.generation].append(tokens[end - 1])
                    if len(drafts[rows.generation]) < counts[rows.generation]:
                        going_on[end - 1] = rows.generation, rows.start + len(rows.tokens)
            if not going_on:
                break
            hidden = step.hidden().copy()
            batch = [_Rows(*at, [hidden[row]], [tokens[row]]) for row, at in going_on.items()]
        return drafts

    def _start(self, batch: Sequence[_Rows]) -> Step:
        spans = [rows.generation.span(rows.start, len(rows.tokens)) for rows in batch]
        tokens = [token for rows in batch for token in rows.tokens]
        hidden = np.stack([row for rows in batch for row in rows.hidden])
        assert self._step.input
        inputs = {self._step.input: hidden, **self._runner.lookups(self._step, tokens)}
        return self._backend.start_step(self._step, spans, inputs, [GREEDY] * len(tokens))


def _take_rows(generation: RequestState, count: int) -> _Rows:
    start = generation.computed - len(generation.undrafted)
    hidden = generation.undrafted[:count]
    del generation.undrafted[:count]
    # A request that drew no token has none after its last row, and any will do for a draft.
    following = [*generation.tokens[start + 1 : start + 1 + count], 0][:count]
    return _Rows(generation, start, hidden, following)
