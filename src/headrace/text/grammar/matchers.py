"""Following grammars through replies, within one amount of memory for them all.

llguidance builds a grammar's lexer as it goes and keeps every state, which is 30 MB for one long
string with a `maxLength`. Its own limits count states and not bytes. So each call is measured, and
when the room is full the largest grammar is dropped, to be compiled and replayed when next needed.
"""

import re
from collections.abc import Callable, Sequence
from threading import Lock
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from headrace.errors import RequestError
from headrace.platform.memory import heap_growth, heap_mark
from headrace.sizes import format_size

Mask = NDArray[np.uint32]  # a bit for each token, as llguidance packs them

_FAILED = "the grammar failed while generating"
_REBUILDS = 2  # another thread's allocations may be taken for the grammar's


class Room:
    def __init__(self, nbytes: Callable[[], int]) -> None:
        self.nbytes = nbytes
        self._grammars: WeakSet[Grammar] = WeakSet()
        self._held = 0  # or less, since grammars leave unnoticed
        self._lock = Lock()

    def charge(self, grammar: "Grammar", nbytes: int) -> None:
        with self._lock:
            self._grammars.add(grammar)
            grammar.nbytes = max(grammar.nbytes + nbytes, 0)
            self._held += max(nbytes, 0)
            while self._held > self.nbytes():
                self._held = sum(each.nbytes for each in self._grammars)
                if self._held > self.nbytes():
                    max(self._grammars, key=lambda each: each.nbytes).drop()

    def clear(self) -> None:
        with self._lock:
            for grammar in self._grammars:
                if grammar.nbytes:
                    grammar.drop()


class Grammar:
    """All that llguidance holds for one request's grammar. Its matchers share one lexer."""

    def __init__(self, build: Callable[[], LLMatcher], room: Room, mask_words: int) -> None:
        self.room, self.mask_words = room, mask_words
        self._build = build
        self.drop()

    def drop(self) -> None:
        self._start: LLMatcher | None = None
        self.states: WeakKeyDictionary[Matcher, tuple[LLMatcher, int]] = WeakKeyDictionary()
        self.nbytes = 0

    def state_of(self, matcher: "Matcher") -> LLMatcher:
        """After all of its tokens."""
        states = self.states  # another thread may drop them meanwhile
        if (known := states.get(matcher)) is None:
            start = self._start = self._start or self._build()
            known = start.deep_copy(), 0
        state, consumed = known
        state.consume_tokens(matcher.tokens[consumed:])
        states[matcher] = state, len(matcher.tokens)
        return state


class Matcher:
    """One reply's place in a grammar."""

    def __init__(self, grammar: Grammar, tokens: Sequence[int] = ()) -> None:
        self._grammar = grammar
        self.tokens = list(tokens)  # they are consumed with the next mask, while the model runs

    def fork(self) -> "Matcher":
        twin, states = Matcher(self._grammar, self.tokens), self._grammar.states
        if known := states.get(self):
            mark = heap_mark()
            states[twin] = known[0].deep_copy(), known[1]
            self._grammar.room.charge(self._grammar, heap_growth(mark))
        return twin

    def __del__(self) -> None:
        """Drafts fork at every step, and must not seem to fill the room."""
        if self in self._grammar.states:
            mark = heap_mark()
            self._grammar.states.pop(self, None)
            self._grammar.nbytes += heap_growth(mark)

    def mask(self, problem: str = _FAILED) -> Mask:
        mask = np.empty(self._grammar.mask_words, np.uint32)

        def fill(state: LLMatcher) -> None:
            mask[:] = np.frombuffer(state.compute_bitmask(), np.uint32)

        self._measured(fill, problem)
        return mask

    def allowed_of(self, tokens: list[int], problem: str = _FAILED) -> int:
        """How many of these may come next, in order."""
        counts: list[int] = []
        self._measured(lambda state: counts.append(state.validate_tokens(tokens)), problem)
        return counts[-1]

    def _measured(self, work: Callable[[LLMatcher], None], problem: str) -> None:
        grammar, room = self._grammar, self._grammar.room
        for _ in range(_REBUILDS):
            mark = heap_mark()
            work(state := grammar.state_of(self))
            grown = heap_growth(mark)
            check(state, problem)
            del state
            room.charge(grammar, grown)
            if grown <= room.nbytes():
                return
        raise RequestError(
            f"{problem}: it needs more than the {format_size(room.nbytes())} set aside for "
            "grammars. Simplify it, or raise --request-ram."
        )


def check(state: LLMatcher, problem: str) -> None:
    if state.is_error():
        # What follows the cause is a listing of the grammar, or a backtrace.
        cause = re.split(r"\n\s*\d+ \||\n<", state.get_error())[0]
        raise RequestError(f"{problem}: {' '.join(cause.split())[:300]}")
