"""A request on its way to a replica, and its reply on the way back.

Ray takes whatever a replica yields, however little the client reads. So the front tells the
replica how much it has passed on, and the reply waits while it is too far ahead of that.
"""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message

from headrace.sizes import KIB

MOST_UNREAD_BYTES = 128 * KIB
_RETRY_SECONDS = 1


@dataclass(frozen=True)
class Call:
    """An HTTP request."""

    method: str
    path: str
    headers: list[tuple[bytes, bytes]]
    body: bytes = b""
    id: str = field(default_factory=secrets.token_hex)


class Reply:
    """The replica's end."""

    def __init__(self) -> None:
        self._ready: list[Message] = []
        self._written = self._read = 0
        self._abandoned = False
        self._news, self._room = asyncio.Event(), asyncio.Event()

    async def messages(self, app: ASGIApp, call: Call) -> AsyncGenerator[list[Message], None]:
        """The app's ASGI messages, as many at a time as are ready."""
        scope = {"type": "http", "method": call.method, "path": call.path, "headers": call.headers}
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": call.body})
        answering = asyncio.ensure_future(app(scope, received.get, self._send))
        answering.add_done_callback(lambda _: self._news.set())
        try:
            while self._ready or not answering.done():
                await self._news.wait()
                self._news.clear()
                ready, self._ready = self._ready, []
                yield ready
            answering.result()
        finally:  # after a cancellation, this ends the request
            received.put_nowait({"type": "http.disconnect"})
            self._abandoned = True
            self._room.set()

    def acknowledge(self, nbytes: int) -> None:
        """The client has been given this much in all."""
        self._read = max(self._read, nbytes)
        self._room.set()

    async def _send(self, message: Message) -> None:
        while self._written - self._read > MOST_UNREAD_BYTES and not self._abandoned:
            self._room.clear()
            await self._room.wait()
        self._written += len(message.get("body", b""))
        self._ready.append(message)
        self._news.set()


class Receipts:
    """The front's end."""

    def __init__(self) -> None:
        self._read = self._told = 0
        self._due = asyncio.Event()

    def count(self, message: Message) -> None:
        self._read += len(message.get("body", b""))
        if self._read - self._told >= MOST_UNREAD_BYTES // 2:
            self._due.set()

    async def keep_sending(self, acknowledge: Callable[[int], Awaitable[bool]]) -> None:
        """Until it is cancelled. `acknowledge` says whether the replica heard."""
        while await self._due.wait():
            self._due.clear()
            self._told = self._read
            while not await acknowledge(self._told):
                await asyncio.sleep(_RETRY_SECONDS)
