"""Holding a reply of a set length to a JSON schema."""

from collections.abc import Collection, Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headrace.engine.requests import Constraint
from headrace.text.kit import TextKit
from headrace.text.reply.options import OutputFormat, ReplyOptions
from headrace.text.templates.chat import ChatPrompt


class Repeated:
    """Starts over after each stop token. A finished grammar's masks would cost nothing."""

    def __init__(self, start: Constraint, stop_ids: Collection[int]) -> None:
        self._start, self._stop_ids = start, stop_ids
        self._current = start.fork()

    def allowed(self) -> NDArray[np.uint32] | None:
        return self._current.allowed()

    def advance(self, token: int) -> None:
        if token in self._stop_ids:
            self._current = self._start.fork()
        else:
            self._current.advance(token)

    def fork(self) -> Self:
        twin = copy(self)
        twin._current = self._current.fork()
        return twin


def documents(text: TextKit, schema: Mapping[str, Any]) -> Constraint:
    """One JSON document after another, each under the constraint that a server would use."""
    options = ReplyOptions(output=OutputFormat("json_schema", schema))
    constraint = text.reply(ChatPrompt([]), options).constraint()
    assert constraint
    return Repeated(constraint, text.grammars.stop_ids)
