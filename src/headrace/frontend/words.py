"""Sampling settings that name text, as the token ids that the engine takes."""

import re
from collections.abc import Sequence

from headrace.errors import RequestError
from headrace.text import TextKit

_DRY_BREAKERS = "\n", ":", '"', "*"  # llama.cpp's
_MOST_STRINGS = 1024
_MOST_CHARACTERS = 256


class Words:
    def __init__(self, text: TextKit) -> None:
        self._text = text
        self._latest: tuple[Sequence[str], frozenset[int]] = (), frozenset()

    def bad_words(self, words: Sequence[str]) -> list[list[int]]:
        """Each word as it starts a text, and as it follows a space."""
        words = _checked(words, "bad_words")
        spellings = (lead + word.lstrip() for word in words for lead in ("", " "))
        return [self._text.tokenizer.encode(text, add_special=False) for text in spellings if text]

    def dry_breakers(self, breakers: Sequence[str] | None) -> frozenset[int]:
        """The tokens that hold one of these strings."""
        wanted = _DRY_BREAKERS if breakers is None else _checked(breakers, "dry_sequence_breakers")
        if not wanted:
            return frozenset()
        strings, tokens = self._latest
        if wanted != strings:
            tokenizer = self._text.tokenizer
            pattern = re.compile(b"|".join(re.escape(s.encode(errors="replace")) for s in wanted))
            ids = range(tokenizer.size)
            tokens = frozenset(i for i in ids if pattern.search(tokenizer.token_bytes(i)))
            self._latest = wanted, tokens
        return tokens


def _checked(strings: Sequence[str], name: str) -> tuple[str, ...]:
    if (
        isinstance(strings, str)
        or not isinstance(strings, Sequence)
        or len(strings) > _MOST_STRINGS
        or not all(isinstance(each, str) and 0 < len(each) <= _MOST_CHARACTERS for each in strings)
    ):
        raise RequestError(
            f"{name} must be a list of at most {_MOST_STRINGS} strings, "
            f"each of 1 to {_MOST_CHARACTERS} characters."
        )
    return tuple(strings)
