"""What a server needs that passes its requests to other processes: a supervisor, or replicas."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import Receive, Scope

from headrace.server.allowance import Allowance, Lease
from headrace.server.http.bodies import Json, parse_object, read_body, until_disconnect, weigh
from headrace.server.settings import Settings
from headrace.sizes import KIB

_REQUEST_BYTES = 32 * KIB  # its two connections and its tasks
_KEY_HEADERS = (b"authorization", b"x-api-key")  # each key's prompts are kept apart


@dataclass(frozen=True)
class Upload:
    body: bytearray
    lease: Lease

    def release(self) -> None:
        """Once the body has been passed on."""
        self.body.clear()
        self.lease.resize(_REQUEST_BYTES)


class Intake:
    """Reads bodies within the memory for requests."""

    def __init__(self, settings: Settings) -> None:
        self.allowance = Allowance(settings.request_ram)
        self._upload_seconds = settings.upload_seconds

    @property
    def most_bytes(self) -> int:
        return self.allowance.requests.nbytes + self.allowance.preparing.nbytes

    @asynccontextmanager
    async def upload(self, scope: Scope, receive: Receive) -> AsyncIterator[Upload]:
        with Lease(self.allowance.requests) as lease:
            lease.resize(_REQUEST_BYTES)
            yield Upload(
                await read_body(Request(scope, receive), lease, self._upload_seconds), lease
            )

    def parsed(self, upload: Upload) -> Json:
        """Drop it before the next `await`, since its memory is no longer counted."""
        room = self.allowance.preparing
        weight = weigh(upload.body, room.nbytes)
        with room.taken(weight.document + weight.text + weight.structure):
            return parse_object(upload.body)


def key_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in scope["headers"] if name in _KEY_HEADERS]


async def while_connected(work: Awaitable[None], receive: Receive) -> None:
    """The work is cancelled if the client leaves."""
    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(until_disconnect(receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()
