"""One request's life apart from its route: its body, its memory, its end and its log lines."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request
from starlette.types import Send

from headrace.errors import HeadraceError
from headrace.frontend.choice import Choice
from headrace.server.allowance import Lease
from headrace.server.http.bodies import Json, parse_object, read_body, until_disconnect, weigh
from headrace.server.http.errors import ApiError, as_api_error, client_left
from headrace.server.http.replies import WRITE_BYTES, error_response
from headrace.server.run import Run
from headrace.server.service import Service

T = TypeVar("T")

logger = logging.getLogger("headrace.server")

TOKEN_BYTES = 48  # an id in a list
_REQUEST_BYTES = 2 * WRITE_BYTES  # its connection, tasks and unsent text
_TEXT_COPIES = 3  # that rendering a prompt holds at once
_PROGRESS_SECONDS = 10


class Exchange:
    """One request. It ends early when its client leaves or the server stops."""

    def __init__(self, service: Service, request: Request, send: Send, held: ExitStack) -> None:
        self.service, self.request, self.send, self.held = service, request, send, held
        self._lease = held.enter_context(Lease(service.allowance.requests))
        self._interruption: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()
        self._run: Run | None = None
        self._refusal: ApiError | None = None
        self.outcome = "answered"  # for the log, if it has no run
        self.kept_bytes = 0  # what may live on of the parsed body
        service.interruptions.add(self._interruption)
        held.callback(service.interruptions.discard, self._interruption)

    async def prepare(self, work: Callable[[Json], T], token_bytes: int = TOKEN_BYTES) -> T:
        """Read the body, and give it to `work` on another thread."""
        service = self.service
        self.hold(0)
        reading = read_body(self.request, self._lease, service.settings.upload_seconds)
        body = await self.unless_interrupted(asyncio.create_task(reading))
        self.held.callback(asyncio.create_task(self._watch()).cancel)
        working = service.threads.submit(self._parse_for, work, body, token_bytes)
        return await self.unless_interrupted(asyncio.wrap_future(working))

    def hold(self, nbytes: int) -> None:
        """Take this much of the memory for requests, in place of what it held."""
        self._lease.resize(_REQUEST_BYTES + nbytes)

    def start(self, choices: list[Choice]) -> Run:
        """The run ends with the exchange, at the latest."""
        run = self._run = self.service.start(choices)
        self.held.callback(run.fail, client_left())
        self._interruption.add_done_callback(lambda why: run.fail(why.result()))
        self.held.callback(asyncio.create_task(_log_progress(run)).cancel)
        return run

    async def refuse(self, refusal: ApiError) -> None:
        self._refusal = refusal
        if self._run:
            self._run.fail(refusal)
        scope = self.request.scope
        await error_response(refusal, scope["path"])(scope, self.request.receive, self.send)

    def report(self) -> None:
        """With none of the client's text, which an error's message may quote."""
        run, ending = self._run, self.outcome
        if error := self._refusal or (run.failure if run else None):
            brief = f"{error.status} {error.code or 'refused'}"
            ending = error.message if error.status >= 499 else brief
        elif run:
            ending = ", ".join(sorted({choice.end.reason for choice in run.choices if choice.end}))
        if run:
            self.service.metrics.observe(run)
            ending = f"{_figures(run)}; {ending}"
        logger.info("%s %s: %s", self.request.scope["path"], self.service.name, ending)

    def _parse_for(self, work: Callable[[Json], T], body: bytearray, token_bytes: int) -> T:
        room = self.service.allowance.preparing
        most_characters = self.service.processor.most_characters
        weight = weigh(body, room.nbytes)
        rendered = min(weight.text, 4 * most_characters)  # a longer text is refused
        later = _TEXT_COPIES * rendered + token_bytes * min(len(body), self.service.most_tokens)
        if not self.service.processor.images.problem:  # one's base64, and the files of all
            later = max(later, 2 * weight.text)
        self.kept_bytes = weight.structure // 4 + min(weight.text, most_characters)
        with room.taken(weight.structure + weight.text + max(weight.document, later)):
            try:
                return work(_emptied(body))
            except (ApiError, HeadraceError, ValidationError) as error:
                refusal = as_api_error(error)
            # A new one, since a traceback would keep all that was parsed until a full collection.
            refusal = replace(refusal)
        raise refusal

    async def unless_interrupted(self, work: asyncio.Future[T]) -> T:
        try:
            either: list[asyncio.Future[Any]] = [work, self._interruption]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                return work.result()
            raise self._interruption.result()
        finally:
            work.cancel()

    async def _watch(self) -> None:
        await until_disconnect(self.request.receive)
        if not self._interruption.done():
            self._interruption.set_result(client_left())


def _emptied(body: bytearray) -> Json:
    try:
        return parse_object(body)
    finally:
        body.clear()


async def _log_progress(run: Run) -> None:
    while run.first_token_at is None:
        await asyncio.sleep(_PROGRESS_SECONDS)
        if run.first_token_at is None and (read := run.progress):
            logger.info("reading %d prompt tokens: %.0f%%", read.prompt_tokens, 100 * read.fraction)


def _figures(run: Run) -> str:
    usage = run.usage

    def speed(tokens: int, seconds: float) -> str:
        return f" at {tokens / seconds:.1f}/s" if seconds else ""

    prefill = speed(usage.prompt_tokens - usage.cached_tokens, usage.prefill_seconds)
    return (
        f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached){prefill}, "
        f"{usage.output_tokens} generated{speed(usage.output_tokens - 1, usage.decode_seconds)}, "
        f"{perf_counter() - run.started:.1f} s"
    )
