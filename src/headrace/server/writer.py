"""What a protocol implements to write a reply, and the parts that the protocols share."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from headrace.frontend.choice import Choice
from headrace.frontend.events import Answer, Event, Usage
from headrace.server.http.errors import ApiError
from headrace.server.http.replies import dumps


class Writer(ABC):
    """One reply in one protocol. The methods that return text return a part of the stream."""

    stream_type = "text/event-stream; charset=utf-8"

    @abstractmethod
    def whole(self, answers: Sequence[Answer], usage: Usage) -> dict[str, Any]:
        """A long list may be given as an iterator, and is then never in memory at once."""

    @abstractmethod
    def begin(self, usage: Usage) -> str: ...

    @abstractmethod
    def write(self, choice: int, event: Event) -> str: ...

    @abstractmethod
    def end(self, usage: Usage) -> str: ...

    @abstractmethod
    def fail(self, error: ApiError) -> str: ...

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def adapt(self, choices: list[Choice]) -> list[Choice]:
        """For a protocol that has ways of its own to end a reply."""
        return choices


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def dropped(usage: Usage) -> dict[str, int]:
    """Our addition to each protocol's usage."""
    return {"dropped_messages": usage.dropped_messages} if usage.dropped_messages else {}


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\ndata: {dumps({'type': name, **fields})}\n\n"


def data_event(value: dict[str, Any]) -> str:
    return f"data: {dumps(value)}\n\n"


def json_line(value: dict[str, Any]) -> str:
    return dumps(value) + "\n"


def error_event(error: ApiError, path: str) -> str:
    """Ends a stream whose writer is gone."""
    if path.startswith("/api/"):
        return json_line(error.for_ollama())
    if path.startswith("/v1/messages"):
        return named_event("error", **error.for_anthropic())
    if path.endswith("/responses"):
        fields = {"code": "server_error", "message": error.message, "param": None}
        return named_event("error", **fields, **error.for_openai())
    return data_event(error.for_openai())
