"""A whole server of one model, which takes its requests from Ray instead of a socket."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass

from prometheus_client import generate_latest
from ray import serve
from starlette.types import Message

from headrace.errors import InferenceError
from headrace.platform.memory import stop_hoarding_freed_memory
from headrace.server.app import create_app
from headrace.server.card import ModelCard
from headrace.server.launch import ModelArgs, loaded_service
from headrace.server.log import logging_to_stderr
from headrace.server.replicas.cluster import listen_on_the_nodes_address

logger = logging.getLogger("headrace.server")


@dataclass(frozen=True)
class Call:
    """An HTTP request."""

    method: str
    path: str
    headers: list[tuple[bytes, bytes]]
    body: bytes = b""


class Replica:
    def __init__(self, args: ModelArgs, log_level: str) -> None:
        self._held = ExitStack()
        listen_on_the_nodes_address()
        self._held.enter_context(logging_to_stderr(log_level))
        self._service = self._held.enter_context(loaded_service(args, logger.info))
        self._app = create_app(self._service)
        stop_hoarding_freed_memory()

    async def respond(self, call: Call) -> AsyncIterator[list[Message]]:
        """The reply's ASGI messages, as many at a time as are ready."""
        scope = {"type": "http", "method": call.method, "path": call.path, "headers": call.headers}
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": call.body})
        sent: list[Message] = []
        news = asyncio.Event()

        async def send(message: Message) -> None:
            sent.append(message)
            news.set()

        answering = asyncio.ensure_future(self._app(scope, received.get, send))
        answering.add_done_callback(lambda _: news.set())
        try:
            while sent or not answering.done():
                await news.wait()
                news.clear()
                ready, sent[:] = sent[:], []
                yield ready
            answering.result()
        finally:
            received.put_nowait({"type": "http.disconnect"})  # after a cancellation, this ends it

    async def card(self) -> ModelCard:
        await self.check_health()
        return self._service.card

    async def metrics(self) -> tuple[str, str]:
        """Its rank, which its successor inherits, and its metrics."""
        rank = str(serve.get_replica_context().rank.rank)
        return rank, generate_latest(self._service.metrics.registry).decode()

    async def interrupt(self) -> None:
        self._service.interrupt_all()

    async def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        if problem := self._service.engine.status().problem:
            raise InferenceError(problem)

    def __del__(self) -> None:
        """Serve calls this when it stops a replica."""
        self._held.close()
