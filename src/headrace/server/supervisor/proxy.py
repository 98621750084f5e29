"""Passing a request to the worker of the model that it names, and the reply back."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from dataclasses import dataclass

import httpx
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from headrace.server.allowance import Allowance, Lease, Workroom
from headrace.server.catalog import Catalog
from headrace.server.endpoints import Json
from headrace.server.http.bodies import parse_object, read_body, weigh
from headrace.server.http.errors import ApiError
from headrace.server.http.replies import error_event, json_response
from headrace.server.ollama.generation import unloaded
from headrace.server.ollama.options import keep_alive_seconds
from headrace.server.settings import Settings
from headrace.server.supervisor.pool import Pool, ServedModel
from headrace.sizes import KIB

_PIECE_BYTES = 16 * KIB
REQUEST_BYTES = 32 * KIB  # its two connections and its tasks
_KEY_HEADERS = (b"authorization", b"x-api-key")  # a worker keeps each key's prompts apart
_EVENT_ENDINGS = {"text/event-stream": b"\n\n", "application/x-ndjson": b"\n"}
_CONNECTION_HEADERS = (b"connection", b"date", b"transfer-encoding")


def forwarding_bytes(settings: Settings) -> int:
    """The most that requests take in the supervisor."""
    allowance = Allowance(settings.request_ram)
    return allowance.requests.nbytes + allowance.preparing.nbytes


def key_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in scope["headers"] if name in _KEY_HEADERS]


def parsed(body: bytearray, room: Workroom) -> Json:
    weight = weigh(body, room.nbytes)
    with room.taken(weight.document + weight.text + weight.structure):
        return parse_object(body)


async def while_connected(work: Awaitable[None], receive: Receive) -> None:
    """The work is cancelled if the client leaves."""
    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(_until_disconnect(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()


@dataclass(frozen=True)
class _Wish:
    """What a body asks of the supervisor."""

    model: ServedModel
    idle_seconds: float | None
    only_unloads: bool


class Proxy:
    def __init__(
        self, models: Mapping[str, ServedModel], catalog: Catalog, pool: Pool, settings: Settings
    ) -> None:
        self._models, self._catalog, self._pool = models, catalog, pool
        self._allowance = Allowance(settings.request_ram)
        self._upload_seconds = settings.upload_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with Lease(self._allowance.requests) as lease:
            lease.resize(REQUEST_BYTES)
            body = await read_body(Request(scope, receive), lease, self._upload_seconds)
            wish = self._wish(
                parsed(body, self._allowance.preparing),
                for_ollama=scope["path"].startswith("/api/"),
            )
            if wish.only_unloads:
                self._pool.unload(wish.model)
                await json_response(unloaded(wish.model.card.name))(scope, receive, send)
                return
            # Closing the connection to the worker is what cancels a request there.
            await while_connected(self._forward(wish, scope, body, lease, send), receive)

    def _wish(self, body: Json, for_ollama: bool) -> _Wish:
        if not isinstance(name := body.get("model") or "", str):
            raise ApiError(400, "model: give a name", param="model")
        seconds = keep_alive_seconds(body.get("keep_alive")) if for_ollama else None
        asks = any(body.get(field) for field in ("prompt", "suffix", "messages"))
        return _Wish(
            self._models[self._catalog.find(name).name], seconds, seconds == 0 and not asks
        )

    async def _forward(
        self, wish: _Wish, scope: Scope, body: bytearray, lease: Lease, send: Send
    ) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            for start in range(0, len(body), _PIECE_BYTES):
                yield bytes(body[start : start + _PIECE_BYTES])
            body.clear()
            lease.resize(REQUEST_BYTES)

        begun = is_between_events = False
        try:
            async with (
                self._pool.using(wish.model, wish.idle_seconds) as worker,
                worker.client.stream(
                    "POST", scope["path"], content=pieces(), headers=key_headers(scope)
                ) as reply,
            ):
                status, begun = reply.status_code, True
                headers = [
                    pair for pair in reply.headers.raw if pair[0].lower() not in _CONNECTION_HEADERS
                ]
                await send({"type": "http.response.start", "status": status, "headers": headers})
                ending = _EVENT_ENDINGS.get(reply.headers.get("content-type", "").split(";")[0])
                is_between_events = ending is not None
                async for data in reply.aiter_raw():
                    is_between_events = ending is not None and data.endswith(ending)
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        except httpx.TransportError:
            message = f"the process of {wish.model.card.name} ended; the next request restarts it"
            if not begun:
                raise ApiError(502, message) from None
            if not is_between_events:
                return  # an unfinished body tells the client that the reply was cut
            event = error_event(ApiError(502, message), scope["path"])
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body"})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
