"""How well a model predicts a text, and how far its predictions are from another model's.

The method is llama-perplexity's: the text is cut into windows, and only the second half of each is
scored, so that every token has some context. Logits are reduced as they arrive.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import BinaryIO

import numpy as np

from headrace.arrays import Ints
from headrace.engine import Engine
from headrace.engine.requests import Event, Failed, Finished, PromptScores, Request
from headrace.measure.divergence import LogProbs, kl_of_logprobs, log_softmax

RowReader = Callable[[LogProbs], None]

STORED_TYPE = np.dtype(np.uint16)
_STEP = 32 / np.iinfo(STORED_TYPE).max  # nats; what is less likely than e ** -32 counts as that


@dataclass(frozen=True)
class Perplexity:
    value: float
    error: float  # one standard error


@dataclass(frozen=True)
class Divergence:
    mean_kl: float
    p99_kl: float
    same_top_token: float


def cut_windows(ids: Sequence[int], length: int, bos: int | None) -> Ints:
    """[windows, tokens]. A shorter text is one window; what is left of a longer one is dropped."""
    length = min(length, len(ids))
    windows = np.array(ids[: len(ids) - len(ids) % length], np.int32).reshape(-1, length)
    if bos is not None:
        windows[:, 0] = bos
    return windows


def scored_tokens(windows: Ints) -> int:
    count, length = windows.shape
    return int(count * (length - _first_scored(length)))


def perplexity(
    engine: Engine, windows: Ints, read_row: RowReader | None, advance: Callable[[], None]
) -> Perplexity:
    """`read_row` gets each scored token's distribution, in order, on the engine's thread."""
    losses = np.empty((len(windows), scored_tokens(windows) // len(windows)))
    for window, row in zip(windows, losses, strict=True):
        row[:] = _score(engine, window.tolist(), read_row)
        advance()
    value = float(np.exp(losses.mean()))
    return Perplexity(value, value * float(losses.std(ddof=1)) / math.sqrt(losses.size))


def _first_scored(length: int) -> int:
    return length // 2 + 1


def _score(engine: Engine, ids: list[int], read_row: RowReader | None) -> list[float]:
    losses: list[float] = []
    ending: SimpleQueue[Finished | Failed] = SimpleQueue()

    def listen(event: Event) -> None:
        # Here, and not through a queue, where a whole window's logits could pile up.
        if isinstance(event, PromptScores) and event.logits is not None:
            for position, logits in enumerate(event.logits, event.start):
                if position >= _first_scored(len(ids)):
                    logprobs = log_softmax(logits)
                    losses.append(-logprobs[ids[position]])
                    if read_row:
                        read_row(logprobs)
        elif isinstance(event, Finished | Failed):
            ending.put(event)

    engine.submit(Request(ids, max_tokens=0, keep_prompt_logits=True, reuse=False), listen)
    if isinstance(end := ending.get(), Failed):
        raise end.error
    return losses


class Reference:
    """One model's distributions, which wait in a file until the other model has been loaded."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tops: list[int] = []
        self._divergences: list[float] = []
        self._same_tops = 0

    def store(self, logprobs: LogProbs) -> None:
        steps = np.rint((logprobs.max() - logprobs) / _STEP)
        self._file.write(steps.clip(max=np.iinfo(STORED_TYPE).max).astype(STORED_TYPE).tobytes())
        self._tops.append(int(logprobs.argmax()))

    def compare(self, logprobs: LogProbs) -> None:
        row, nbytes = len(self._divergences), len(logprobs) * STORED_TYPE.itemsize
        self._file.seek(row * nbytes)
        steps = np.frombuffer(self._file.read(nbytes), STORED_TYPE)
        expected = log_softmax(steps.astype(np.float32) * np.float32(-_STEP))
        self._divergences.append(kl_of_logprobs(expected, logprobs))
        self._same_tops += self._tops[row] == int(logprobs.argmax())

    def divergence(self) -> Divergence:
        return Divergence(
            mean_kl=float(np.mean(self._divergences)),
            p99_kl=float(np.percentile(self._divergences, 99)),
            same_top_token=self._same_tops / len(self._divergences),
        )
