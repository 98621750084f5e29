"""Ending a completion at the end of a line, as llama.cpp's editor plugins ask."""

from collections.abc import Sequence
from time import monotonic

from headrace.engine.requests import Event as EngineEvent
from headrace.frontend.choice import Choice
from headrace.frontend.events import Ended, Event
from headrace.text import Content


class LineLimited(Choice):
    """Ends at a line that is indented too little, or at the first line's end after a time."""

    def __init__(self, inner: Choice, least_indent: int, seconds: float) -> None:
        self.request, self.usage, self.echo, self.end = inner.request, inner.usage, None, None
        self._inner, self._least_indent, self._seconds = inner, least_indent, seconds
        self._started: float | None = None
        self._indent: int | None = None  # of a new line, until its text begins

    def read(self, event: EngineEvent) -> Sequence[Event]:
        events: list[Event] = []
        for part in self._inner.read(event):
            if isinstance(part, Content) and (length := self._cut(part.text)) is not None:
                self.end = Ended("length")
                return [*events, Content(part.text[:length]), self.end]
            events.append(part)
        self.end = self._inner.end
        return events

    def _cut(self, text: str) -> int | None:
        self._started = self._started or monotonic()
        for index, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._least_indent:
                    return index
            self._indent = 0 if character == "\n" else None
            if character == "\n" and monotonic() - self._started > self._seconds:
                return index + 1
        return None
