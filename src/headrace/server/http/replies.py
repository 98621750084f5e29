"""Sending a run's events to a client, streamed or whole."""

import asyncio
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from time import monotonic
from typing import Any

from starlette.responses import Response
from starlette.types import Send

from headrace.frontend.choice import Choice
from headrace.frontend.events import Answer, Event, Scored, Usage
from headrace.server.allowance import Lease
from headrace.server.http.errors import ApiError
from headrace.server.run import Run

WRITE_BYTES = 16_384  # about the most that is written at once, or waits for a slow reader
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_KEPT_EVENT_BYTES = 16
_REMEMBERED_TOKENS = 2048

# Tokens are written with this and f-strings, several times faster than building dictionaries.
quote = encode_basestring_ascii
dumps = json.JSONEncoder(separators=(",", ":")).encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)


def scored_entry(score: Scored, bytes_of: Callable[[int], bytes]) -> dict[str, Any]:
    """A token and its alternatives, as OpenAI's chat, Ollama and llama.cpp all list them."""
    own, *others = (
        _named(bytes_of(token)) | {"logprob": finite(logprob)} for token, logprob in score.pairs
    )
    return own | {"top_logprobs": others}


def scored_json(score: Scored, bytes_of: Callable[[int], bytes]) -> str:
    """`scored_entry` as text, for streams, at a third of the cost."""
    own, *others = [
        f"{_opening(bytes_of(token))}{max(logprob, _LEAST_LOGPROB)!r}"
        for token, logprob in score.pairs
    ]
    return f'{own},"top_logprobs":[{"},".join(others)}{"}" if others else ""}]}}'


def _named(data: bytes) -> dict[str, Any]:
    return {"token": data.decode(errors="replace"), "bytes": list(data)}


@lru_cache(_REMEMBERED_TOKENS)
def _opening(data: bytes) -> str:
    return f'{dumps(_named(data))[:-1]},"logprob":'


def dropped(usage: Usage) -> dict[str, int]:
    """Our addition to each protocol's usage."""
    return {"dropped_messages": usage.dropped_messages} if usage.dropped_messages else {}


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\ndata: {dumps({'type': name, **fields})}\n\n"


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dumps(value), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    body = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    body = error.for_ollama() if path.startswith("/api/") else body
    return json_response(body, error.status, error.headers)


def error_event(error: ApiError, path: str) -> bytes:
    """Ends a stream whose writer is gone."""
    if path.startswith("/api/"):
        return f"{dumps(error.for_ollama())}\n".encode()
    if path.startswith("/v1/messages"):
        return f"event: error\ndata: {dumps(error.for_anthropic())}\n\n".encode()
    body = error.for_openai()
    if path.endswith("/responses"):
        fields = {"code": "server_error", "message": error.message, "param": None}
        return named_event("error", **fields, **body).encode()
    return f"data: {dumps(body)}\n\n".encode()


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


async def send_whole(send: Send, run: Run, writer: Writer, lease: Lease) -> None:
    """Raises the run's failure, before anything is sent."""
    answers = [Answer() for _ in run.choices]
    scores = run.choices[0].request.logprobs
    token_bytes = _KEPT_EVENT_BYTES + (0 if scores is None else Scored.nbytes(scores))
    while not run.finished:
        for choice, event in await run.next_events():
            answers[choice].add(event)
        lease.resize(token_bytes * sum(choice.usage.output_tokens for choice in run.choices))
    await send_json(send, writer.whole(answers, run.usage))


async def send_json(send: Send, value: Any) -> None:
    writes = _batched(_json_texts(value))
    first, second = next(writes), next(writes, None)
    headers = [(b"content-type", b"application/json")]
    headers += [] if second else [(b"content-length", b"%d" % len(first))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    while second:
        await send({"type": "http.response.body", "body": first, "more_body": True})
        await asyncio.sleep(0)  # `send` itself lets others run only when the client is slow
        first, second = second, next(writes, None)
    await send({"type": "http.response.body", "body": first})


async def send_stream(send: Send, run: Run, writer: Writer, keep_alive_seconds: float) -> None:
    loop, sent_at = asyncio.get_running_loop(), monotonic()

    async def put(texts: Iterable[str]) -> None:
        nonlocal sent_at
        for count, data in enumerate(_batched(texts)):
            if count:
                await asyncio.sleep(0)
            # This is called only if `send` has to wait, which is when the client is not reading.
            # Unlike `call_soon`, a timer that is cancelled costs no turn of the loop.
            pausing = loop.call_later(0, run.pause)
            await send({"type": "http.response.body", "body": data, "more_body": True})
            pausing.cancel()
            run.resume()
            sent_at = monotonic()

    async def interrupt_regularly() -> None:
        while True:
            await asyncio.sleep(keep_alive_seconds / 2)
            run.interrupt()

    headers = [
        (b"content-type", writer.stream_type.encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    ticker = asyncio.create_task(interrupt_regularly())
    try:
        await put([writer.begin(run.usage)])
        while not run.finished:
            await put(writer.write(*pair) for pair in await run.next_events())
            if monotonic() - sent_at >= keep_alive_seconds / 2 and not run.finished:
                await put([writer.keep_alive()])
        last = writer.end(run.usage)
    except ApiError as error:
        last = writer.fail(error.with_traceback(None))  # which would keep the run in a cycle
    finally:
        ticker.cancel()
    await send({"type": "http.response.body", "body": last.encode()})


def _batched(texts: Iterable[str]) -> Iterator[bytes]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= WRITE_BYTES:
            yield "".join(batch).encode()
            batch, size = [], 0
    if size:
        yield "".join(batch).encode()


def _json_texts(value: Any) -> Iterator[str]:
    try:
        yield dumps(value)
    except TypeError:  # it is or holds an iterator
        if isinstance(value, dict):
            for index, (key, item) in enumerate(value.items()):
                yield f"{',' if index else '{'}{quote(key)}:"
                yield from _json_texts(item)
            yield "}"
        else:
            yield "["
            for index, item in enumerate(value):
                yield "," if index else ""
                yield from _json_texts(item)
            yield "]"
