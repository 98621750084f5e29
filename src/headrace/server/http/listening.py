"""The listening socket, and uvicorn on it, with a bound on connections and an orderly end."""

import asyncio
import ipaddress
import logging
import math
import os
import resource
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any

import psutil
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from headrace.errors import RequestError
from headrace.server.http.replies import WRITE_BYTES
from headrace.server.settings import MAX_CONNECTIONS, Settings

logger = logging.getLogger("headrace.server")

# Longer than clients keep an idle connection, so that none is closed just as it is reused.
_IDLE_SECONDS = 120
_IDLE_SECONDS_IN_A_CROWD = 1
_UNREAD_SECONDS = 600  # after which a client that takes nothing has gone
_LAST_WORDS_SECONDS = 2
_POLL_SECONDS = 0.05
_WARNING_SECONDS = 60
_SPARE_DESCRIPTORS = 16  # for imports, metrics and the process that tries grammars


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(_resolve(host, 0)[1][0]).is_loopback


def bind(host: str, port: int) -> socket.socket:
    """Claim the address, so that a clash shows before the model loads."""
    family, address = _resolve(host, port)
    try:
        return socket.create_server(
            address, family=family, backlog=2048, dualstack_ipv6=address[0] == "::"
        )
    except OSError as error:
        raise RequestError(
            f"Cannot listen on {host} port {port} ({os.strerror(error.errno or 0)}). "
            "Give another --port."
        ) from None


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise RequestError(f"Cannot listen on {host!r} ({error}). Give another --host.") from None
    family, *_, address = min(found)  # IPv4 if there is a choice
    return family, address


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """Always h11: with httptools, a request that offers HTTP/2 would lose its body."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(WRITE_BYTES)
        self._answered_at = monotonic()

    def on_response_complete(self) -> None:
        self._answered_at = monotonic()
        super().on_response_complete()

    @property
    def idle_seconds(self) -> float:
        busy = self.cycle and not self.cycle.response_complete
        return 0 if busy or self.transport.is_closing() else monotonic() - self._answered_at

    def _unsupported_upgrade_warning(self) -> None:
        """Staying with HTTP/1.1 is a proper answer to the offer."""


class HttpServer(uvicorn.Server):
    """On SIGTERM or Ctrl-C it refuses new connections, and lets running replies finish for a
    while. Then `on_deadline` is to end the rest, each with its protocol's error."""

    def __init__(self, app: ASGIApp, settings: Settings, on_deadline: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            loop="asyncio",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        super().__init__(config)
        self._drain_seconds = settings.drain_seconds
        self._on_deadline = on_deadline
        self._warned_at = -math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = [asyncio.create_task(self._accept(one)) for one in sockets or ()]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        for listener in sockets or ():
            listener.close()
        for connection in self._connections():
            connection.shutdown()
        await self._drain(self._drain_seconds, until=lambda: self.force_exit)
        self._on_deadline()
        await self._drain(_LAST_WORDS_SECONDS)
        for connection in self._connections():
            connection.transport.abort()
        await self._drain(_LAST_WORDS_SECONDS)

    async def _accept(self, listener: socket.socket) -> None:
        """asyncio's own loop has no bound, and logs a traceback for each attempt that fails."""
        loop, most = asyncio.get_running_loop(), _most_connections()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                with ExitStack() as unless_served:
                    unless_served.enter_context(client)
                    while len(self.server_state.connections) >= most:
                        await self._make_room(f"all {most} connections are in use")
                    _tune(client)
                    await loop.connect_accepted_socket(self._new_connection, client)
                    unless_served.pop_all()
            except ConnectionError:
                pass  # the client has gone already
            except OSError as error:
                await self._make_room(f"cannot accept a connection ({error.strerror})")

    def _new_connection(self) -> _Connection:
        return _Connection(self.config, self.server_state, self.lifespan.state)

    async def _make_room(self, problem: str) -> None:
        if monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = monotonic()
            logger.warning("%s; idle ones are closed, and new ones wait", problem)
        idlest = max(self._connections(), key=lambda one: one.idle_seconds, default=None)
        if idlest and idlest.idle_seconds > _IDLE_SECONDS_IN_A_CROWD:
            idlest.transport.close()
            await asyncio.sleep(0)
        else:
            await asyncio.sleep(_POLL_SECONDS)

    def _connections(self) -> list[_Connection]:
        return [one for one in self.server_state.connections if isinstance(one, _Connection)]

    async def _drain(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        state, deadline = self.server_state, monotonic() + seconds
        while (state.connections or state.tasks) and monotonic() < deadline and not until():
            await asyncio.sleep(_POLL_SECONDS)


def _most_connections() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return max(1, min(MAX_CONNECTIONS, limit - psutil.Process().num_fds() - _SPARE_DESCRIPTORS))


def _tune(client: socket.socket) -> None:
    if client.family in (socket.AF_INET, socket.AF_INET6):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(AttributeError, OSError):  # only Linux has it
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
