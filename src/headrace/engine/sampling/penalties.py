"""What a request's history does to its next logits, as one edit for each token concerned."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from headrace.backends.sampling import EDIT
from headrace.engine.requests import Request
from headrace.engine.sampling.dry import dry_penalties

# Extreme settings must not overflow float32. Beyond these they change nothing more.
_LARGEST_OFFSET = 1e30
_LARGEST_PENALTY = 1e20


class Penalties:
    """Bias, the three classic penalties, DRY, `bad_words` and `min_tokens`.

    A token changes at most two of the lasting edits, so they are kept ready to send.
    """

    def __init__(self, request: Request, prompt: Sequence[int]) -> None:
        sampling = self._sampling = request.sampling
        self._request = request
        self._penalty = min(
            max(sampling.repetition_penalty, 1 / _LARGEST_PENALTY), _LARGEST_PENALTY
        )
        self._counts = bool(sampling.repeat_last_n) and bool(
            self._penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        bans = request.bad_words or request.min_tokens
        self.active = bool(self._counts or sampling.logit_bias or sampling.dry_multiplier or bans)
        self._history = array("i", prompt if self.active else ())
        self._prompt_tokens = len(self._history)
        self._window = sampling.repeat_last_n if sampling.repeat_last_n >= 0 else 2**62
        self._in_prompt: Counter[int] = Counter()
        if self._counts and self._penalty != 1:
            self._in_prompt.update(prompt[-self._window :])
        self._in_reply: Counter[int] = Counter()
        self._bad_endings: dict[tuple[int, ...], list[int]] = {}
        for *start, last in request.bad_words:
            self._bad_endings.setdefault(tuple(start), []).append(last)
        self._bad_lengths = set(map(len, self._bad_endings))
        self._places: dict[int, int] = {}
        self._edits = np.empty(0, EDIT)
        for token in (*sampling.logit_bias, *self._in_prompt):
            self._refresh(token)

    def push(self, token: int) -> None:
        self._history.append(token)
        self._count_last(1)

    def pop(self) -> None:
        self._count_last(-1)
        self._history.pop()

    def edits(self) -> NDArray[np.void]:
        passing: dict[int, float] = dict.fromkeys(self._banned(), -math.inf)
        if self._sampling.dry_multiplier:
            history = np.frombuffer(self._history, np.int32)
            for token, penalty in dry_penalties(history, self._request).items():
                passing.setdefault(token, -min(penalty, _LARGEST_OFFSET))
        for token in passing.keys() - self._places.keys():
            self._refresh(token)
        edits = self._edits[: len(self._places)].copy()
        if passing:
            edits["offset"][[self._places[token] for token in passing]] += list(passing.values())
        return edits

    def _banned(self) -> Iterator[int]:
        history = self._history
        generated = len(history) - self._prompt_tokens
        if generated < self._request.min_tokens:
            yield from self._request.stop_ids
        for length in self._bad_lengths:
            if length <= generated:
                yield from self._bad_endings.get(tuple(history[len(history) - length :]), ())

    def _count_last(self, change: int) -> None:
        """The last token enters the window, and may push one out of it."""
        if self._counts:
            last = len(self._history) - 1
            self._count(last, change)
            if last >= self._window:
                self._count(last - self._window, -change)

    def _count(self, position: int, change: int) -> None:
        token = self._history[position]
        (self._in_prompt if position < self._prompt_tokens else self._in_reply)[token] += change
        self._refresh(token)

    def _refresh(self, token: int) -> None:
        sampling, count = self._sampling, self._in_reply[token]
        offset = float(sampling.logit_bias.get(token, 0.0))
        if offset != -math.inf:
            if count:
                offset -= sampling.presence_penalty + sampling.frequency_penalty * count
            offset = min(max(offset, -_LARGEST_OFFSET), _LARGEST_OFFSET)
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._edits):
            self._edits = np.concatenate([self._edits, np.empty(place + 64, EDIT)])
        self._edits[place] = token, self._penalty if count or self._in_prompt[token] else 1, offset
