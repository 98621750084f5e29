"""Choosing the drafts for a sequence's next step. The step loop verifies them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from headrace.backends.protocol import Span, Step
from headrace.engine.request_state import RequestState
from headrace.engine.speculative.draft_length import Chances, Cost
from headrace.engine.speculative.lookup import LONGEST_MATCH
from headrace.engine.speculative.mtp import MtpDrafter

Mode = Literal["auto", "lookup", "mtp"]

_FIXED_LEAST_MATCH = 3
_FIXED_MTP_DRAFTS = 2
_PLAIN_EVERY = 32  # auto takes a plain step this often, to know what one costs
_MTP_TRIAL_EVERY = 32  # and tries the MTP block this often, to know how well it drafts
_PLAIN_RATE = 0.2


@dataclass(frozen=True)
class _Source:
    chances: Chances
    cost: Cost


@dataclass(frozen=True)
class _Guess:
    """Only the first `verified` tokens go into the step, but the next one is judged for free."""

    source: _Source
    tokens: list[int]
    first_kind: int
    verified: int
    position: int


class Speculator:
    """`lookup` and `mtp` always draft when they can. `auto` uses either, when it pays."""

    def __init__(self, mode: Mode, most_drafts: int, mtp: MtpDrafter | None = None) -> None:
        self.most_drafts = most_drafts
        self._mode = mode
        self.mtp = mtp
        # Lookup's drafts are told apart by the length of the match, and MTP's by their depth.
        by_match = Chances([length / 10 for length in range(LONGEST_MATCH + 1)])
        self._from_lookup = _Source(by_match, Cost())
        self._from_mtp = _Source(Chances([0.7, 0.6, 0.5]), Cost())
        self._guesses: dict[RequestState, _Guess] = {}
        self._sequences = 0
        self._plain_seconds: float | None = None
        self._steps_since_plain = 0
        self._steps_since_mtp = 0

    def propose(
        self, room: Mapping[RequestState, int], sequences: int
    ) -> dict[RequestState, list[int]]:
        """Drafts for some of a step's `sequences`, each within its room."""
        if sequences != self._sequences:
            self._sequences, self._plain_seconds = sequences, None
            self._steps_since_plain = _PLAIN_EVERY
        self._guesses, predicted = {}, {}
        for generation, most in room.items():
            found: list[int] = []
            matched, position = 0, len(generation.tokens)
            if self._mode != "mtp":
                found, matched = generation.lookup.continuation(generation.tokens, most)
            looked_up, count = self._draft_counts(len(found), matched, most)
            self._guesses[generation] = _Guess(
                self._from_lookup, found, matched, looked_up, position
            )
            if count:
                predicted[generation] = count
        self._steps_since_mtp = 0 if predicted else self._steps_since_mtp + 1
        if predicted and self.mtp:
            for generation, drafts in self.mtp.draft(predicted).items():
                position = len(generation.tokens)
                self._guesses[generation] = _Guess(self._from_mtp, drafts, 0, len(drafts), position)
        guesses = self._guesses.items()
        return {each: guess.tokens[: guess.verified] for each, guess in guesses if guess.verified}

    def _draft_counts(self, found: int, matched: int, most: int) -> tuple[int, int]:
        """How many drafts to take from lookup, or else from the MTP block."""
        if self._mode == "lookup":
            return (min(found, matched) if matched >= _FIXED_LEAST_MATCH else 0), 0
        if self._mode == "mtp":
            return 0, min(most, _FIXED_MTP_DRAFTS)
        if self._steps_since_plain >= _PLAIN_EVERY:
            return 0, 0
        lookup, mtp = self._from_lookup, self._from_mtp
        gain, looked_up = lookup.cost.best([lookup.chances[matched + i] for i in range(found)])
        if self.mtp:
            mtp_gain, predicted = mtp.cost.best([mtp.chances[i] for i in range(most)])
            if mtp_gain > gain:
                return 0, predicted
            if not looked_up and self._steps_since_mtp >= _MTP_TRIAL_EVERY:
                return 0, 1
        return looked_up, 0

    def read_step(
        self, generations: Sequence[RequestState], spans: Sequence[Span], step: Step, seconds: float
    ) -> None:
        """Learn from a step, once its tokens have been added to the generations."""
        if self._guesses:
            self._learn(seconds)
        self._guesses = {}
        if self.mtp:
            self.mtp.read_step(generations, spans, step)

    def _learn(self, seconds: float) -> None:
        drafts: Counter[Cost] = Counter()
        for generation, guess in self._guesses.items():
            truth = generation.tokens[guess.position :]
            for index, (draft, token) in enumerate(zip(guess.tokens, truth, strict=False)):
                guess.source.chances.record(guess.first_kind + index, draft == token)
            drafts[guess.source.cost] += guess.verified
        if drafts.total():
            self._steps_since_plain += 1
            if self._plain_seconds:
                # What one sequence's draft costs, every sequence of the step pays.
                cost = max(drafts, key=drafts.__getitem__)
                cost.record(drafts.total() / self._sequences, seconds / self._plain_seconds)
            return
        self._steps_since_plain = 0
        before = self._plain_seconds or seconds
        self._plain_seconds = min(seconds * 1.25, before + _PLAIN_RATE * (seconds - before))
        self._from_lookup.cost.forget_a_little()
        self._from_mtp.cost.forget_a_little()
