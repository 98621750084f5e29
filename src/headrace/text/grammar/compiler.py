"""Compiling grammars for one vocabulary, within bounds."""

import hashlib
from collections import deque
from collections.abc import Callable, Collection
from functools import cached_property, partial
from threading import Lock
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from headrace.errors import RequestError
from headrace.text.grammar.matchers import Grammar, Mask, Matcher, Room
from headrace.text.grammar.trial import limits, survives
from headrace.text.tokenizer.base import Tokenizer

_REMEMBERED_GRAMMARS = 256
_REHEARSED_TOKENS = 8
_HEADROOM = 4  # a reply may come to places that cost the lexer more than the rehearsal did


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

        Those in use share half of `most_bytes()`. Compiling one may take the rest, or all of it.
        """
        if not stop_ids:
            raise RequestError("the model names no end token, so its output cannot be constrained")
        self.tokenizer = tokenizer
        self._room = Room(lambda: most_bytes() // 2)
        self._mask_words = tokenizer.size // 32 + 1  # llguidance's masks have a spare bit
        self.stop_ids = sorted(stop_ids)
        self._tried: deque[tuple[bytes, bool]] = deque(maxlen=_REMEMBERED_GRAMMARS)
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
        bits = np.zeros(32 * self._mask_words, np.bool_)
        bits[np.fromiter(tokens, np.intp)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def compile(self, source: str) -> Grammar:
        source = source.encode(errors="replace").decode()
        digest = hashlib.sha256(source.encode()).digest()
        build = partial(self._build, source, self._takes_all(source, digest))

        def built(headroom: int) -> Grammar:
            grammar = Grammar(partial(build, headroom), self._room, self._mask_words)
            Matcher(grammar).allowed_of([], "the schema or grammar cannot be enforced")
            return grammar

        if digest not in self._rehearsed:
            self._rehearse(Matcher(built(1)))
            self._rehearsed.append(digest)
        return built(_HEADROOM)

    def _takes_all(self, source: str, digest: bytes) -> bool:
        if (takes_all := dict(self._tried.copy()).get(digest)) is None:
            takes_all = not survives(source, self._room.nbytes())
            if takes_all and not survives(source, 2 * self._room.nbytes()):
                raise GrammarTooLargeError
            self._tried.append((digest, takes_all))
        return takes_all

    def _build(self, source: str, takes_all: bool, headroom: int) -> LLMatcher:
        with self._compiling:
            if takes_all:
                self._room.clear()
            return LLMatcher(self.index, source, log_level=0, limits=limits(headroom))

    def _rehearse(self, matcher: Matcher) -> None:
        """Some limits are met only with the real vocabulary. Meet them before the prefill."""
        for _ in range(_REHEARSED_TOKENS):
            mask = matcher.mask("the schema or grammar is too costly to enforce") & self.unending
            going_on = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
            if not going_on.size:
                return
            matcher.tokens.append(int(going_on[going_on.size // 2]))
