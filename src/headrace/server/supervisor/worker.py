"""One model's process, on a Unix socket that only this user can reach."""

import asyncio
import os
import shutil
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory

import httpx

from headrace.server.supervisor.child import Answer, Child, running_child

# Serves a model on the socket until SIGTERM, and calls the function once it is ready. Must pickle.
Serve = Callable[[socket.socket, Callable[[], None]], None]

_HEALTH_SECONDS = 5


@dataclass(frozen=True)
class Worker:
    child: Child
    client: httpx.AsyncClient

    async def failure(self) -> str:
        """Wait until it can serve no more, and say why."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEALTH_SECONDS):
                    return await self.child.ending()
            with suppress(httpx.TransportError):
                if (await self.client.get("/health", timeout=_HEALTH_SECONDS)).is_error:
                    return "reports that its engine has failed"


@asynccontextmanager
async def running_worker(serve: Serve) -> AsyncIterator[Worker]:
    with TemporaryDirectory(prefix="headrace-") as private_folder:
        path = f"{private_folder}/socket"
        transport = httpx.AsyncHTTPTransport(uds=path, limits=httpx.Limits(), verify=False)
        async with (
            httpx.AsyncClient(
                transport=transport, base_url="http://localhost", timeout=None, trust_env=False
            ) as client,
            running_child(partial(_listen, serve, path)) as child,
        ):
            await child.answer()
            yield Worker(child, client)


def _listen(serve: Serve, path: str, answer: Answer) -> None:
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        try:
            serve(listener, partial(answer, None))
        finally:
            shutil.rmtree(os.path.dirname(path), ignore_errors=True)  # if the supervisor was killed
