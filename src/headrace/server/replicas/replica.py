"""A whole server of one model, which takes its requests from Ray instead of a socket."""

import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing

from prometheus_client import generate_latest
from ray import serve
from starlette.types import Message

from headrace.errors import InferenceError
from headrace.server.app import create_app
from headrace.server.card import ModelCard
from headrace.server.launch import ModelArgs, loaded_service, tune_process
from headrace.server.log import logging_to_stderr
from headrace.server.replicas.calls import Call, Reply
from headrace.server.replicas.cluster import listen_on_the_nodes_address

logger = logging.getLogger("headrace.server")


class Replica:
    def __init__(self, args: ModelArgs, log_level: str) -> None:
        self._held = ExitStack()
        listen_on_the_nodes_address()
        self._held.enter_context(logging_to_stderr(log_level))
        self._service = self._held.enter_context(loaded_service(args, logger.info))
        self._app = create_app(self._service)
        self._replies: dict[str, Reply] = {}
        tune_process()

    async def respond(self, call: Call) -> AsyncIterator[list[Message]]:
        reply = self._replies[call.id] = Reply()
        try:
            async with aclosing(reply.messages(self._app, call)) as batches:
                async for messages in batches:
                    yield messages
        finally:
            del self._replies[call.id]

    async def acknowledge(self, call_id: str, nbytes: int) -> bool:
        """False if the call is not running here."""
        if reply := self._replies.get(call_id):
            reply.acknowledge(nbytes)
        return reply is not None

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
