"""Holding a reply to a grammar, token by token, without touching its reasoning."""

import hashlib
from collections import deque
from collections.abc import Collection
from copy import copy
from enum import Enum, auto
from functools import cached_property
from types import SimpleNamespace
from typing import Protocol, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from headrace.errors import RequestError
from headrace.text.formats.dialects import GRANITE_CALLS, THINK_CLOSE, THINK_OPEN
from headrace.text.grammar.trial import survives
from headrace.text.tokenizer.base import Tokenizer

Mask = NDArray[np.uint32]  # a bit for each token, as llguidance packs them

_MARKER_BYTES = 32
_REMEMBERED_GRAMMARS = 256
_GAP_TOKENS = 2  # line breaks allowed between the reasoning and the answer


class _Source(SimpleNamespace):
    """The shape in which llguidance takes a tokenizer."""

    def __call__(self, text: str | bytes) -> list[int]:
        ids: list[int] = self.encode(text if isinstance(text, str) else text.decode(), False)
        return ids


class GrammarVocabulary:
    """llguidance's index of a vocabulary. Slow to build, so build one for each model."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        if not stop_ids:
            raise RequestError("the model names no end token, so its output cannot be constrained")
        self.tokenizer = tokenizer
        self.stop_ids = sorted(stop_ids)
        self._tried: deque[bytes] = deque(maxlen=_REMEMBERED_GRAMMARS)
        tokenizer.prepare()
        # Grammars spell tool-call tags as text, whichever tokens the model writes them with.
        special = tokenizer.special - {tokenizer.controls.get(GRANITE_CALLS)} | set(stop_ids)
        tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        source = _Source(
            eos_token_id=self.stop_ids[0],
            bos_token_id=None,
            tokens=tokens,
            special_token_ids=sorted(special),
            encode=self._encode_continuation,
        )
        self.index = LLTokenizer(TokenizerWrapper(source), eos_token=self.stop_ids)
        self.line_breaks = [i for i, text in enumerate(tokens) if text in (b"\n", b"\n\n")]

    def _encode_continuation(self, text: str, add_special: bool) -> list[int]:
        """Tokens that spell exactly `text`, which a prefix space or normalisation would spoil."""
        ids = self.tokenizer.encode(text, add_special)
        if b"".join(map(self.tokenizer.token_bytes, ids)) == text.encode():
            return ids
        return self.index.greedy_tokenize(text) if hasattr(self, "index") else ids

    @cached_property
    def unending(self) -> Mask:
        return ~_mask_of(self.stop_ids, self.tokenizer) & _mask_of(
            range(self.tokenizer.size), self.tokenizer
        )

    def compile(self, grammar: str) -> LLMatcher:
        grammar = grammar.encode(errors="replace").decode()
        if (digest := hashlib.sha256(grammar.encode()).digest()) not in self._tried:
            if not survives(grammar):
                raise RequestError("the schema or grammar is too large or too deep; simplify it")
            self._tried.append(digest)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.index, grammar, log_level=0, limits=limits)
        _check(matcher, "the schema or grammar cannot be enforced")
        return matcher


class _Watch:
    """Looks for a marker in the reply, whichever tokens spell it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._recent = b""

    def text_after(self, marker: str, token: int) -> bytes | None:
        """The rest of `token`, if it completes `marker`."""
        text = self._recent + self._tokenizer.token_bytes(token)
        _, found, rest = text.partition(marker.encode())
        self._recent = b"" if found else text[-_MARKER_BYTES:]
        return rest if found else None


class _Phase(Enum):
    UNDECIDED = auto()  # the model may still open its reasoning
    THINKING = auto()
    GAP = auto()
    WAITING = auto()  # free text, until the trigger
    BOUND = auto()


class GrammarConstraint:
    """Binds the answer to `matcher`: all of it, or only what follows a `trigger`."""

    def __init__(
        self,
        vocabulary: GrammarVocabulary,
        matcher: LLMatcher,
        *,
        opens_thinking: bool = False,
        may_think: bool = False,
        trigger: str | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._matcher = matcher.deep_copy()
        self._trigger = trigger
        self._think_token = vocabulary.tokenizer.controls.get(THINK_OPEN)
        self._answer = _Phase.WAITING if trigger else _Phase.BOUND
        self._phase = self._answer
        if opens_thinking:
            self._phase = _Phase.THINKING
        elif may_think and self._think_token is not None:
            self._phase = _Phase.UNDECIDED
        self._watch = _Watch(vocabulary.tokenizer)
        self._gap = 0

    def allowed(self) -> Mask | None:
        if self._trigger and self._phase is not _Phase.BOUND:
            return None
        if self._phase is _Phase.THINKING:
            return self._vocabulary.unending
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        _check(self._matcher, "the grammar failed while generating")
        tokenizer = self._vocabulary.tokenizer
        if self._phase is _Phase.UNDECIDED and self._think_token is not None:
            return mask | _mask_of([self._think_token], tokenizer)
        if self._phase is _Phase.GAP:
            return mask | _mask_of(self._vocabulary.line_breaks, tokenizer)
        return mask

    def fork(self) -> Self:
        twin = copy(self)
        twin._matcher, twin._watch = self._matcher.deep_copy(), copy(self._watch)
        return twin

    def advance(self, token: int) -> None:
        if self._phase is _Phase.UNDECIDED:
            self._phase = _Phase.THINKING if token == self._think_token else self._answer
        if self._phase is _Phase.THINKING:
            if self._watch.text_after(THINK_CLOSE, token) is not None:
                self._phase = _Phase.WAITING if self._trigger else _Phase.GAP
        elif self._phase is _Phase.WAITING:
            if (rest := self._watch.text_after(self._trigger or "", token)) is not None:
                self._phase = _Phase.BOUND
                self._matcher.try_consume_tokens(self._vocabulary.index.tokenize_bytes(rest))
        elif self._phase is _Phase.GAP and token in self._vocabulary.line_breaks:
            self._gap += 1
            self._phase = _Phase.GAP if self._gap < _GAP_TOKENS else _Phase.BOUND
        elif token not in self._vocabulary.stop_ids:
            self._phase = _Phase.BOUND
            self._matcher.consume_token(token)
            _check(self._matcher, "the grammar failed while generating")


class _Constraint(Protocol):
    def allowed(self) -> Mask | None: ...
    def advance(self, token: int) -> None: ...
    def fork(self) -> Self: ...


class ThinkingBudget:
    """Closes the reasoning after `budget` tokens of it, and otherwise defers to `inner`."""

    def __init__(
        self, tokenizer: Tokenizer, budget: int, opens_thinking: bool, inner: _Constraint | None
    ) -> None:
        self._tokenizer = tokenizer
        self._inner = inner
        self._left = budget
        self._closing = tokenizer.encode(THINK_CLOSE, add_special=False)
        self._thinking = opens_thinking
        self._over = False
        self._watch = _Watch(tokenizer)

    def allowed(self) -> Mask | None:
        if self._thinking and 0 <= -self._left < len(self._closing):
            return _mask_of([self._closing[-self._left]], self._tokenizer)
        return self._inner.allowed() if self._inner else None

    def fork(self) -> Self:
        twin = copy(self)
        twin._inner, twin._watch = self._inner and self._inner.fork(), copy(self._watch)
        return twin

    def advance(self, token: int) -> None:
        if self._thinking:
            self._left -= 1
            self._over = self._watch.text_after(THINK_CLOSE, token) is not None
            self._thinking = not self._over
        elif not self._over:
            self._thinking = self._watch.text_after(THINK_OPEN, token) is not None
        if self._inner:
            self._inner.advance(token)


def _mask_of(tokens: Collection[int], tokenizer: Tokenizer) -> Mask:
    """As long as llguidance's masks, which have a spare bit."""
    bits = np.zeros((tokenizer.size // 32 + 1) * 32, np.bool_)
    bits[np.fromiter(tokens, np.intp)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def _check(matcher: LLMatcher, problem: str) -> None:
    if matcher.is_error():
        raise RequestError(f"{problem}: {matcher.get_error().strip().splitlines()[0][:300]}")
