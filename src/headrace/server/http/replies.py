"""Sending a run's events to a client, streamed or whole, until either ends."""

import asyncio
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii
from time import monotonic
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.server.http.errors import ApiError
from headrace.server.job import Answer, Event, Usage
from headrace.server.run import Run
from headrace.server.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_CLIENT_LEFT = 499

# Tokens are written with this and f-strings, several times faster than building dictionaries.
quote = encode_basestring_ascii


def dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\ndata: {dumps({'type': name, **fields})}\n\n"


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dumps(value), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    body = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    return json_response(body, error.status, error.headers)


class Writer(ABC):
    """One reply in one protocol. The methods that return text return server-sent events."""

    @abstractmethod
    def whole(self, answers: Sequence[Answer], usage: Usage) -> dict[str, Any]: ...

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


class Reply(Response):
    def __init__(self, service: Service, run: Run, writer: Writer, stream: bool) -> None:
        super().__init__()
        self._service, self._run, self._writer, self._stream = service, run, writer, stream
        self._sent_at = monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._stream:
                await self._send_stream(send)
            else:
                await (await self._collect(scope["path"]))(scope, receive, send)
        finally:
            watcher.cancel()
            self._run.close()
            self._service.record(scope["path"], self._run)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._run.abandon()

    async def _collect(self, path: str) -> Response:
        run = self._run
        events: list[list[Event]] = [[] for _ in run.choices]
        try:
            while not run.finished:
                for choice, event in await run.next_events():
                    events[choice].append(event)
        except ApiError as error:
            return error_response(error, path)
        if run.abandoned:
            return Response(status_code=_CLIENT_LEFT)
        return json_response(self._writer.whole(list(map(Answer.collect, events)), run.usage))

    async def _send_stream(self, send: Send) -> None:
        run, writer = self._run, self._writer
        interval = self._service.settings.keep_alive_seconds

        async def put(text: str, more: bool = True) -> None:
            self._sent_at = monotonic()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await put(writer.begin(run.usage))
        ticker = asyncio.create_task(self._interrupt_every(interval / 2))
        try:
            while not run.finished:
                events = await run.next_events()
                if text := "".join([writer.write(choice, event) for choice, event in events]):
                    await put(text)
                elif monotonic() - self._sent_at >= interval / 2:
                    await put(writer.keep_alive())
            await put("" if run.abandoned else writer.end(run.usage), more=False)
        except ApiError as error:
            await put(writer.fail(error), more=False)
        finally:
            ticker.cancel()

    async def _interrupt_every(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            self._run.interrupt()
