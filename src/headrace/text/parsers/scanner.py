"""Reading text that is still arriving.

Each method is a generator that yields when it needs more text, so a parser written with
`yield from` reads top to bottom and gives the same result however the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from headrace.text.tokenizer.base import any_of

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Markers:
    """Strings to stop at. None may occur inside another, except at its end."""

    def __init__(self, *strings: str) -> None:
        self.strings = strings
        self.pattern = any_of(strings)
        self.beginning = any_of({string[0] for string in strings})


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._recorded: list[str] | None = None
        self._unrecorded = 0  # characters that were put back, and are in the record already

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def put_back(self, text: str) -> None:
        """Undo the reading of `text`."""
        if self._text.endswith(text, 0, self._at):
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0
        self._unrecorded += len(text)

    def record(self) -> None:
        """Start keeping what is read, for `recorded`."""
        self._recorded, self._unrecorded = [], 0

    def recorded(self) -> str:
        text, self._recorded = "".join(self._recorded or ()), None
        return text[: len(text) - self._unrecorded]

    def until(self, markers: Markers, sink: Sink) -> Reading[str | None]:
        """Pass text on up to a marker, and consume and return that. None at the end."""
        while True:
            end = len(self._text)
            if markers.beginning.search(self._text, self._at):
                if found := markers.pattern.search(self._text, self._at):
                    sink(self._read(found.start()))
                    return self._read(found.end())
                if not self.ended:
                    rest = self._text[self._at :]
                    end -= max(_unfinished(rest, marker) for marker in markers.strings)
            sink(self._read(end))
            if self.ended:
                return None
            yield

    def run(self, pattern: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass on a run of characters. `pattern` is a starred character class."""
        while True:
            match = pattern.match(self._text, self._at)
            sink(self._read(match.end() if match else self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield

    def span(self, pattern: re.Pattern[str] = _SPACE) -> Reading[str]:
        pieces: list[str] = []
        yield from self.run(pattern, pieces.append)
        return "".join(pieces)

    def sees(self, *literals: str) -> Reading[bool]:
        """Whether one of `literals` comes next. Consumes nothing."""
        while not self._text.startswith(literals, self._at):
            rest = self._text[self._at : self._at + max(map(len, literals))]
            if self.ended or not any(literal.startswith(rest) for literal in literals):
                return False
            yield
        return True

    def take(self, literal: str) -> Reading[bool]:
        if seen := (yield from self.sees(literal)):
            self._read(self._at + len(literal))
        return seen

    def skip(self, *literals: str) -> Reading[bool]:
        """Take each that comes next, and white space around it. Whether the last was there."""
        taken = False
        yield from self.span()
        for literal in literals:
            if taken := (yield from self.take(literal)):
                yield from self.span()
        return taken

    def character(self) -> Reading[str]:
        """Empty at the end."""
        yield from self.at_end()
        return self._read(min(self._at + 1, len(self._text)))

    def at_end(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    @property
    def unread(self) -> int:
        return len(self._text) - self._at

    def _read(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self._recorded is not None:
            self._recorded.append(text[self._unrecorded :])
            self._unrecorded = max(self._unrecorded - len(text), 0)
        return text


def _unfinished(text: str, marker: str) -> int:
    """The length of the longest end of `text` that could grow into `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0:
        if marker.startswith(text[start:]):
            return len(text) - start
        start = text.find(marker[0], start + 1)
    return 0
