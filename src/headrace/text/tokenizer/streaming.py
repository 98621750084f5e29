"""Turning tokens into text as they arrive, and ending it at a stop string."""

import codecs
from collections.abc import Collection, Iterable

from headrace.text.tokenizer.base import Tokenizer, any_of


class IncrementalDecoder:
    """Holds back the bytes of an unfinished character. Special tokens are dropped unless `kept`."""

    def __init__(self, tokenizer: Tokenizer, kept: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._kept = kept
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        if token in self._tokenizer.special and token not in self._kept:
            return ""
        return self._utf8.decode(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


def unfinished(text: str, marker: str) -> int:
    """The length of the longest end of `text` that could grow into `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0:
        if marker.startswith(text[start:]):
            return len(text) - start
        start = text.find(marker[0], start + 1)
    return 0


class StopStrings:
    """Passes text through up to the first stop string, holding back what may be its beginning."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = [string for string in strings if string]
        self._pattern = any_of(self._strings)
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        if not self._strings:
            return text
        if self.matched is not None:
            return ""
        text = self._held + text
        if self._pattern.search(text):
            # The one that ends first, so that the result does not depend on how text was cut.
            found = ((text.find(string), string) for string in self._strings if string in text)
            start, self.matched = min(found, key=lambda hit: (hit[0] + len(hit[1]), hit[0]))
            self._held = ""
            return text[:start]
        safe = len(text) - max(unfinished(text, string) for string in self._strings)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
