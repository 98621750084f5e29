"""Drafts from a checkpoint's multi-token prediction block.

The block's row at position p reads the model's residual stream at p and the token at p + 1. It
keeps its keys and values in the sequence's own pages, so it shares them through the prefix cache.
"""

from collections.abc import Callable, Sequence

import numpy as np

from headrace.arrays import Floats
from headrace.backends.blocks import RMSNorm
from headrace.backends.protocol import Batch, Span, Step
from headrace.backends.sampling import GREEDY, NOT_FINITE
from headrace.checkpoint.values import read_floats
from headrace.engine.model_runner import ModelRunner, Stage, remember
from headrace.engine.request_state import RequestState
from headrace.models.decoder import MTP


class _HostNorm:
    def __init__(self, norm: RMSNorm) -> None:
        self._scale = read_floats(norm.weight) + np.float32(norm.offset)
        self._epsilon = np.float32(norm.epsilon)

    def __call__(self, rows: Floats) -> Floats:
        mean_square = np.square(rows).mean(axis=-1, keepdims=True)
        normalised: Floats = rows / np.sqrt(mean_square + self._epsilon) * self._scale
        return normalised


class MtpDrafter:
    """Runs the block's layer and head on the runner's last backend, and its input on the host.

    `combine` multiplies rows by the block's input matrix.
    """

    def __init__(
        self, runner: ModelRunner, predictor: MTP, combine: Callable[[Floats], Floats]
    ) -> None:
        self.stage = Stage(runner.last.backend, [predictor.layer])
        self.head = predictor.head
        self._runner = runner
        self._predictor = predictor
        self._combine = combine
        self._model_norm = _HostNorm(runner.model.head.norm)
        self._own_norm = _HostNorm(predictor.head.norm)
        self._embedding_norm = _HostNorm(predictor.embedding_norm)
        self._hidden_norm = _HostNorm(predictor.hidden_norm)

    def read_piece(self, generation: RequestState, piece: Span, batch: Batch) -> None:
        """Take note of a piece of a prompt that has passed the model's last layer."""
        backend = self.stage.backend
        following = generation.tokens[piece.start + 1 : piece.start + piece.length + 1]
        inputs = self._inputs(self._model_norm(backend.read_hidden(batch)), following)
        batch = backend.batch([piece], inputs)
        remember(backend, self._predictor.layer.mixer, batch)
        backend.end_piece(batch)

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
            step = self._start(generation, position, self._own_norm(step.hidden()[-1:]), [token])
        return drafts

    def _read_rows(self, generation: RequestState) -> Step:
        start = generation.computed - len(generation.undrafted)
        rows = generation.undrafted[: self._runner.capacity.step_rows]
        del generation.undrafted[: len(rows)]
        # A request that drew no token has none after its last row, and any will do for a draft.
        following = [*generation.tokens[start + 1 :], 0][: len(rows)]
        return self._start(generation, start, self._model_norm(np.stack(rows)), following)

    def _start(
        self, generation: RequestState, position: int, hidden: Floats, following: list[int]
    ) -> Step:
        span = Span(position, len(following), generation.pages, generation.state)
        inputs, draws = self._inputs(hidden, following), [GREEDY] * len(following)
        return self.stage.backend.start_step([span], inputs, self.stage, self.head, draws)

    def _inputs(self, hidden: Floats, following: list[int]) -> Floats:
        embedded = self._embedding_norm(self._runner.embed(following))
        return self._combine(np.concatenate([embedded, self._hidden_norm(hidden)], axis=1))
