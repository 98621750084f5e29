"""Compiling grammars for one vocabulary, within bounds."""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Collection
from functools import cached_property
from threading import Lock
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from headrace.errors import RequestError
from headrace.text.grammar.trial import limits, survives
from headrace.text.tokenizer.base import Tokenizer

Mask = NDArray[np.uint32]  # a bit for each token, as llguidance packs them

_REMEMBERED_GRAMMARS = 256
_REHEARSED_TOKENS = 8


class GrammarTooLargeError(RequestError):
    def __init__(self) -> None:
        super().__init__("the schema or grammar is too large or too deep; simplify it")


class _Source(SimpleNamespace):
    """The shape in which llguidance takes a tokenizer."""

    def __call__(self, text: str | bytes) -> list[int]:
        ids: list[int] = self.encode(text if isinstance(text, str) else text.decode())
        return ids


class GrammarCompiler:
    """Holds llguidance's index of a vocabulary. Slow to build, so build one for each model."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_ids: Collection[int],
        markers: Collection[int],
        most_bytes: Callable[[], int],
    ) -> None:
        """Grammars spell `markers` as text, whichever tokens the model writes them with.

        One that needs over `most_bytes()` to compile is refused.
        """
        if not stop_ids:
            raise RequestError("the model names no end token, so its output cannot be constrained")
        self.tokenizer = tokenizer
        self._most_bytes = most_bytes
        self.stop_ids = sorted(stop_ids)
        self._tried: deque[bytes] = deque(maxlen=_REMEMBERED_GRAMMARS)
        self._rehearsed: deque[bytes] = deque(maxlen=_REMEMBERED_GRAMMARS)
        self._compiling = Lock()  # the memory set aside is for one at a time
        tokenizer.prepare()
        tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.size)]
        source = _Source(
            eos_token_id=self.stop_ids[0],
            bos_token_id=None,
            tokens=tokens,
            special_token_ids=sorted(tokenizer.special - set(markers) | set(stop_ids)),
            encode=self.encode,
        )
        self.index = LLTokenizer(TokenizerWrapper(source), eos_token=self.stop_ids)
        self.line_breaks = [i for i, text in enumerate(tokens) if text in (b"\n", b"\n\n")]

    def encode(self, text: str) -> list[int]:
        """Tokens that spell exactly `text`, which a prefix space or normalisation would spoil."""
        ids = self.tokenizer.encode(text, add_special=False)
        if b"".join(map(self.tokenizer.token_bytes, ids)) == text.encode():
            return ids
        return self.index.greedy_tokenize(text) if hasattr(self, "index") else ids

    @cached_property
    def unending(self) -> Mask:
        return self.mask_of(range(self.tokenizer.size)) & ~self.mask_of(self.stop_ids)

    def mask_of(self, tokens: Collection[int]) -> Mask:
        """As long as llguidance's masks, which have a spare bit."""
        bits = np.zeros((self.tokenizer.size // 32 + 1) * 32, np.bool_)
        bits[np.fromiter(tokens, np.intp)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def compile(self, grammar: str) -> LLMatcher:
        grammar = grammar.encode(errors="replace").decode()
        digest = hashlib.sha256(grammar.encode()).digest()
        if digest not in self._tried:
            if not survives(grammar, self._most_bytes()):
                raise GrammarTooLargeError
            self._tried.append(digest)
        with self._compiling:
            matcher = LLMatcher(self.index, grammar, log_level=0, limits=limits())
            check(matcher, "the schema or grammar cannot be enforced")
            if digest not in self._rehearsed:
                self._rehearse(matcher.deep_copy())
                self._rehearsed.append(digest)
        return matcher

    def _rehearse(self, matcher: LLMatcher) -> None:
        """Some limits are met only with the real vocabulary. Meet them before the prefill."""
        for _ in range(_REHEARSED_TOKENS):
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            check(matcher, "the schema or grammar is too costly to enforce")
            if not (going_on := np.setdiff1d(allowed, self.stop_ids, assume_unique=True)).size:
                return
            matcher.consume_token(int(going_on[going_on.size // 2]))


def check(matcher: LLMatcher, problem: str) -> None:
    if matcher.is_error():
        # What follows the cause is a listing of the grammar, or a backtrace.
        cause = re.split(r"\n\s*\d+ \||\n<", matcher.get_error())[0]
        raise RequestError(f"{problem}: {' '.join(cause.split())[:300]}")
