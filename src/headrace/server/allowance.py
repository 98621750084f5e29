"""The memory that the plan sets aside for requests, and who holds it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from headrace.platform.memory import release_freed_memory
from headrace.server.http.errors import ApiError
from headrace.sizes import MIB, format_size

_WORTH_RELEASING = 4 * MIB


class Allowance:
    """Each stage of a request has its own part, so that a crowd in one cannot starve the next."""

    def __init__(self, nbytes: int) -> None:
        self.grammar_bytes = nbytes // 4
        nbytes -= self.grammar_bytes
        self.requests = Pool(nbytes // 4, "requests", "Send less")
        self.preparing = Workroom(nbytes // 2)
        self.replies = Pool(nbytes * 3 // 16, "whole replies", "Stream it, ask for less")
        self.stored_bytes = nbytes // 16


class Pool:
    """Used on the event loop. What does not fit is refused."""

    def __init__(self, nbytes: int, holds: str, remedy: str) -> None:
        self.nbytes, self.holds, self.remedy = nbytes, holds, remedy
        self.used = 0


class Lease:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.nbytes = 0

    def resize(self, nbytes: int) -> None:
        pool = self._pool
        if nbytes > pool.nbytes:
            raise _too_large(pool.nbytes, pool.holds, pool.remedy)
        if pool.used + nbytes - self.nbytes > pool.nbytes:
            message = f"the memory for {pool.holds} is full (--request-ram); try again shortly"
            raise ApiError(429, message, "rate_limit_exceeded")
        pool.used += nbytes - self.nbytes
        self.nbytes = nbytes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resize(0)


class Workroom:
    """Used by threads, which wait their turn for room."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = self._free = nbytes
        self._next_in_line = threading.Lock()
        self._freed = threading.Condition()

    @contextmanager
    def taken(self, nbytes: int) -> Iterator[None]:
        if nbytes > self.nbytes:
            raise _too_large(self.nbytes, "reading requests", "Send less")
        with self._next_in_line, self._freed:
            self._freed.wait_for(lambda: self._free >= nbytes)
            self._free -= nbytes
        try:
            yield
        finally:
            if nbytes > _WORTH_RELEASING:
                release_freed_memory()
            with self._freed:
                self._free += nbytes
                self._freed.notify()


def _too_large(room: int, holds: str, remedy: str) -> ApiError:
    return ApiError(
        413,
        f"this needs more than the {format_size(room)} of memory set aside for {holds}. "
        f"{remedy}, or start the server with a larger --request-ram.",
        "request_too_large",
    )
