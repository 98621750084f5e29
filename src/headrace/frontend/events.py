"""The events that answer a job."""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Literal

from headrace.engine.requests import Logprobs
from headrace.text import Content, Part, Reasoning, ToolCall

_PAIR = struct.Struct("=id")


class Scored:
    """A token of the answer, or of an echoed prompt, whose first token has no logprob.

    Packed, since twenty alternatives as Python objects take eight times the memory.
    """

    __slots__ = ("_pairs", "token")

    def __init__(self, token: int, logprobs: Logprobs | None) -> None:
        self.token = token
        pairs = [(token, logprobs.logprob), *logprobs.top] if logprobs else []
        self._pairs = b"".join(starmap(_PAIR.pack, pairs))

    @staticmethod
    def nbytes(alternatives: int) -> int:
        return 112 + _PAIR.size * (1 + alternatives)

    @property
    def logprob(self) -> float | None:
        return _PAIR.unpack_from(self._pairs)[1] if self._pairs else None

    @property
    def top(self) -> list[tuple[int, float]]:
        """The likeliest tokens at this place, and their logprobs."""
        return list(self.pairs)[1:]

    @property
    def pairs(self) -> Iterator[tuple[int, float]]:
        """The token and its logprob, and then `top`."""
        return _PAIR.iter_unpack(self._pairs)


EndReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True, slots=True)
class Ended:
    reason: EndReason
    stop_string: str | None = None
    context_full: bool = False  # the context set the length, and not `max_tokens`


# Each choice's events end with one `Ended`.
Event = Part | Scored | Ended


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    dropped_messages: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


class Answer:
    """One choice's events, added up."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.calls: list[ToolCall] = []
        self.scores: list[Scored] = []
        self.end = Ended("stop")
        # A string for each token would take ten times the memory.
        self._reasoning, self._content = bytearray(), bytearray()
        for event in events:
            self.add(event)

    @property
    def reasoning(self) -> str:
        return self._reasoning.decode()

    @property
    def content(self) -> str:
        return self._content.decode()

    def add(self, event: Event) -> None:
        match event:
            case Reasoning(text):
                self._reasoning += text.encode(errors="replace")
            case Content(text):
                self._content += text.encode(errors="replace")
            case ToolCall():
                self.calls.append(event)
            case Scored():
                self.scores.append(event)
            case Ended():
                self.end = event
