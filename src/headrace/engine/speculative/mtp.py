"""Drafts from a checkpoint's multi-token prediction block.

The block's row at position p reads the model's hidden state at p and the token at p + 1. It
keeps its keys and values in the sequence's own pages, so it shares them through the prefix cache.
"""

from collections.abc import Sequence

import numpy as np

from headrace.arrays import Floats
from headrace.backends.protocol import Prefill, Span, Step
from headrace.backends.sampling import GREEDY, NOT_FINITE
from headrace.engine.model_runner import ModelRunner
from headrace.engine.request_state import RequestState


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
            self.catch_up(generation, leave=self._runner.capacity.step_rows)

    def catch_up(self, generation: RequestState, leave: int = 0) -> None:
        while len(generation.undrafted) > leave:
            self._read_rows(generation).tokens()

    def draft(self, generation: RequestState, count: int) -> list[int]:
        if not generation.undrafted:
            return []
        step = self._read_rows(generation)
        drafts: list[int] = []
        while (token := step.tokens()[-1]) != NOT_FINITE:
            drafts.append(token)
            if len(drafts) == count:
                break
            position = generation.computed + len(drafts) - 1
            step = self._start(generation, position, step.hidden()[-1:].copy(), [token])
        return drafts

    def _read_rows(self, generation: RequestState) -> Step:
        start = generation.computed - len(generation.undrafted)
        rows = generation.undrafted[: self._runner.capacity.step_rows]
        del generation.undrafted[: len(rows)]
        # A request that drew no token has none after its last row, and any will do for a draft.
        following = [*generation.tokens[start + 1 :], 0][: len(rows)]
        return self._start(generation, start, np.stack(rows), following)

    def _start(
        self, generation: RequestState, position: int, hidden: Floats, following: list[int]
    ) -> Step:
        span = Span(position, len(following), generation.pages, generation.state)
        assert self._step.input
        inputs = {self._step.input: hidden, **self._runner.lookups(self._step, following)}
        return self._backend.start_step(self._step, [span], inputs, [GREEDY] * len(following))
