"""The routes in front of the replicas. Ray's handle chooses a replica and carries the request."""

import asyncio
from contextlib import suppress
from math import inf
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.server.app import MODEL_PATHS
from headrace.server.card import ModelCard
from headrace.server.catalog import Catalog
from headrace.server.forwarding import Intake, key_headers, while_connected
from headrace.server.http.errors import ApiError
from headrace.server.http.guard import caller_of
from headrace.server.http.replies import json_response
from headrace.server.metrics import merged, metrics_response, response_counter
from headrace.server.replicas.affinity import Sessions
from headrace.server.replicas.calls import Call, Receipts
from headrace.server.routing import routed
from headrace.server.settings import Settings

_PEEK_SECONDS = 5


def create_app(replicas: DeploymentHandle, card: ModelCard, settings: Settings) -> ASGIApp:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)

    async def health(request: Request) -> Response:
        if not await _ask_all(replicas, "card"):
            raise ApiError(503, "no replica is running")
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        scraped = dict(await _ask_all(replicas, "metrics"))
        return metrics_response(merged(registry.collect(), scraped, "replica"))

    async def page_state(request: Request) -> Response:
        parts: list[Message] = []

        async def keep(message: Message) -> None:
            parts.append(message)

        call = Call("GET", request.scope["path"], key_headers(request.scope))
        await _relay(replicas, "the page", call, keep)
        body = b"".join(part["body"] for part in parts[1:])
        return Response(body, parts[0]["status"], media_type="application/json")

    posts = dict.fromkeys(MODEL_PATHS, _Forwarding(replicas, settings))
    gets = {"/health": health, "/ui/state": page_state, "/metrics": metrics}
    return routed(posts, gets, Catalog([card], lambda _: inf), settings, response_counter(registry))


class _Forwarding:
    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        self._replicas = replicas
        self._intake = Intake(settings)
        self._sessions = Sessions(self._intake.allowance.stored_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller, path = caller_of(scope) or "", scope["path"]
        lacks_id = path.endswith("/responses")

        async def pass_on(message: Message) -> None:
            nonlocal lacks_id
            if lacks_id and self._sessions.note_response(caller, session, message.get("body", b"")):
                lacks_id = False
            await send(message)

        async with self._intake.upload(scope, receive) as upload:
            session = self._sessions.of(caller, self._intake.parsed(upload))
            call = Call("POST", path, key_headers(scope), bytes(upload.body))
            upload.body.clear()  # the lease now stands for the call's copy
            await while_connected(_relay(self._replicas, session, call, pass_on), receive)


async def _ask_all(replicas: DeploymentHandle, method: str, *arguments: object) -> list[Any]:
    """The answers of the replicas that give one."""
    with suppress(TimeoutError, RayError, RayServeException):
        async with asyncio.timeout(2 * _PEEK_SECONDS):  # while there is none, Ray waits
            asked = replicas.broadcast(method, *arguments)
            answers = await asked.results_async(timeout_s=_PEEK_SECONDS, return_exceptions=True)
            return [answer for answer in answers if not isinstance(answer, BaseException)]
    return []


async def _relay(replicas: DeploymentHandle, session: str, call: Call, send: Send) -> None:
    async def acknowledge(nbytes: int) -> bool:
        """To all, since a session moves when a replica comes or goes."""
        return any(await _ask_all(replicas, "acknowledge", call.id, nbytes))

    reply, begun = replicas.options(stream=True, session_id=session).respond.remote(call), False
    receipts = Receipts()
    acknowledging = asyncio.create_task(receipts.keep_sending(acknowledge))
    try:
        async for messages in reply:
            for message in messages:
                begun = True
                await send(message)
                receipts.count(message)
    except asyncio.CancelledError:
        reply.cancel()
        raise
    except RayActorError:
        if not begun:  # otherwise an unfinished body tells the client that the reply was cut
            raise ApiError(502, "the replica that ran this request ended; send it again") from None
    finally:
        acknowledging.cancel()
