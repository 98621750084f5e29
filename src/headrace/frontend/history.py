"""Dropping a conversation's oldest turns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Messages = Sequence[Mapping[str, Any]]

_INSTRUCTIONS = ("system", "developer")


def cuts(messages: Messages, tokens_of: Callable[[Mapping[str, Any]], int], step: int) -> list[int]:
    """How many messages may be dropped, in rising order, from none to all before the last question.

    A cut comes just before a question, about `step` tokens after the previous one. Only the last
    depends on later messages, so a growing conversation keeps its start, and its cached prefix,
    for many turns.
    """
    found, last, size = [0], 0, 0
    for count, message in enumerate(messages[_opening(messages) :]):
        if message.get("role") == "user":
            last = count
            if size >= step:
                found.append(count)
                size = 0
        size += tokens_of(message)
    return sorted({*found, last})


def without_oldest(messages: Messages, count: int) -> Messages:
    """The opening system messages stay."""
    start = _opening(messages)
    return [*messages[:start], *messages[start + count :]]


def _opening(messages: Messages) -> int:
    turns = (index for index, one in enumerate(messages) if one.get("role") not in _INSTRUCTIONS)
    return next(turns, len(messages))
