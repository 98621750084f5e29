"""Sending JSON and errors to a client."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from json.encoder import encode_basestring_ascii
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from headrace.server.http.errors import ApiError

Endpoint = Callable[[Request], Awaitable[Response]]

WRITE_BYTES = 16_384  # about the most that is written at once, or waits for a slow reader

# Tokens are written with this and f-strings, several times faster than building dictionaries.
quote = encode_basestring_ascii
dumps = json.JSONEncoder(separators=(",", ":")).encode


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(dumps(value), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    body = error.for_anthropic() if path.startswith("/v1/messages") else error.for_openai()
    body = error.for_ollama() if path.startswith("/api/") else body
    return json_response(body, error.status, error.headers)


async def send_json(send: Send, value: Any) -> None:
    writes = batched(_json_texts(value))
    first, second = next(writes), next(writes, None)
    headers = [(b"content-type", b"application/json")]
    headers += [] if second else [(b"content-length", b"%d" % len(first))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    while second:
        await send({"type": "http.response.body", "body": first, "more_body": True})
        await asyncio.sleep(0)  # `send` itself lets others run only when the client is slow
        first, second = second, next(writes, None)
    await send({"type": "http.response.body", "body": first})


def batched(texts: Iterable[str]) -> Iterator[bytes]:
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
