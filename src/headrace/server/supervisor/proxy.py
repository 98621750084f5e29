"""Passing a request to the worker of the model that it names, and the reply back."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

import httpx
from starlette.types import Receive, Scope, Send

from headrace.server.catalog import Catalog
from headrace.server.forwarding import Intake, Upload, key_headers, while_connected
from headrace.server.http.bodies import Json
from headrace.server.http.errors import ApiError
from headrace.server.http.replies import json_response
from headrace.server.ollama.generation import unloaded
from headrace.server.ollama.options import keep_alive_seconds
from headrace.server.settings import Settings
from headrace.server.supervisor.pool import ModelPool, ServedModel
from headrace.server.writer import error_event
from headrace.sizes import KIB

_PIECE_BYTES = 16 * KIB
_EVENT_ENDINGS = {"text/event-stream": b"\n\n", "application/x-ndjson": b"\n"}
_CONNECTION_HEADERS = (b"connection", b"date", b"transfer-encoding")


@dataclass(frozen=True)
class _Target:
    """What a body asks of the supervisor."""

    model: ServedModel
    idle_seconds: float | None
    only_unloads: bool


class Proxy:
    def __init__(
        self,
        models: Mapping[str, ServedModel],
        catalog: Catalog,
        pool: ModelPool,
        settings: Settings,
    ) -> None:
        self._models, self._catalog, self._pool = models, catalog, pool
        self._intake = Intake(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._intake.upload(scope, receive) as upload:
            target = self._target(self._intake.parsed(upload), scope["path"].startswith("/api/"))
            if target.only_unloads:
                self._pool.unload(target.model)
                await json_response(unloaded(target.model.card.name))(scope, receive, send)
                return
            # Closing the connection to the worker is what cancels a request there.
            await while_connected(self._forward(target, scope, upload, send), receive)

    def _target(self, body: Json, for_ollama: bool) -> _Target:
        if not isinstance(name := body.get("model") or "", str):
            raise ApiError(400, "model: give a name", param="model")
        seconds = keep_alive_seconds(body.get("keep_alive")) if for_ollama else None
        asks = any(body.get(field) for field in ("prompt", "suffix", "messages"))
        return _Target(
            self._models[self._catalog.find(name).name], seconds, seconds == 0 and not asks
        )

    async def _forward(self, target: _Target, scope: Scope, upload: Upload, send: Send) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            for start in range(0, len(upload.body), _PIECE_BYTES):
                yield bytes(upload.body[start : start + _PIECE_BYTES])
            upload.release()

        begun = is_between_events = False
        try:
            async with (
                self._pool.using(target.model, target.idle_seconds) as worker,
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
            message = f"the process of {target.model.card.name} ended; the next request restarts it"
            if not begun:
                raise ApiError(502, message) from None
            if not is_between_events:
                return  # an unfinished body tells the client that the reply was cut
            event = error_event(ApiError(502, message), scope["path"]).encode()
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body"})
