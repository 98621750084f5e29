"""A POST from its first byte to its last, within the memory set aside for requests."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Generic, TypeVar

import numpy as np
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.arrays import Floats
from headrace.errors import HeadraceError
from headrace.frontend.choice import Choice
from headrace.frontend.events import Scored
from headrace.frontend.job import Job
from headrace.frontend.pooling import PoolingJob
from headrace.frontend.pooling_run import pooling_steps
from headrace.server.allowance import Lease
from headrace.server.fields import BOOKKEEPING, Generation
from headrace.server.http.bodies import parse_object, read_body, weigh
from headrace.server.http.errors import ApiError, as_api_error, client_left
from headrace.server.http.guard import caller_of
from headrace.server.http.replies import (
    WRITE_BYTES,
    Writer,
    dumps,
    error_response,
    send_json,
    send_stream,
    send_whole,
)
from headrace.server.llamacpp.samplers import with_samplers
from headrace.server.run import Run
from headrace.server.service import Service

T = TypeVar("T")
Body = TypeVar("Body", bound=Generation)
Json = dict[str, Any]

logger = logging.getLogger("headrace.server")

_PROGRESS_SECONDS = 10

_REQUEST_BYTES = 2 * WRITE_BYTES  # its connection, tasks and unsent text
_TOKEN_BYTES = 48  # an id in a list
_CHOICE_BYTES, _CHOICE_TOKEN_BYTES = 8192, 24  # its parser; the engine's copies of its prompt
_CONSTRAINT_BYTES = 65_536
_WRITTEN_NUMBER_BYTES = 96  # of the one vector that is being written as JSON
_TEXT_COPIES = 3  # that rendering a prompt holds at once


class Exchange:
    """One request. It ends early when its client leaves or the server stops."""

    def __init__(self, service: Service, request: Request, send: Send, held: ExitStack) -> None:
        self.service, self.request, self.send, self.held = service, request, send, held
        self.lease = held.enter_context(Lease(service.allowance.requests))
        self.interruption: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()
        self.run: Run | None = None
        self.outcome = "answered"  # for the log, if it has no run
        self.kept_bytes = 0  # what may live on of the parsed body
        service.interruptions.add(self.interruption)
        held.callback(service.interruptions.discard, self.interruption)

    async def prepare(self, work: Callable[[Json], T], token_bytes: int = _TOKEN_BYTES) -> T:
        """Read the body, and give it to `work` on another thread."""
        service = self.service
        self.lease.resize(_REQUEST_BYTES)
        reading = read_body(self.request, self.lease, service.settings.upload_seconds)
        body = await self.unless_interrupted(asyncio.create_task(reading))
        self.held.callback(asyncio.create_task(self._watch()).cancel)
        working = service.threads.submit(self._parse_for, work, body, token_bytes)
        return await self.unless_interrupted(asyncio.wrap_future(working))

    def _parse_for(self, work: Callable[[Json], T], body: bytearray, token_bytes: int) -> T:
        room, most_characters = (
            self.service.allowance.preparing,
            self.service.processor.most_characters,
        )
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
            either: list[asyncio.Future[Any]] = [work, self.interruption]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                return work.result()
            raise self.interruption.result()
        finally:
            work.cancel()

    async def _watch(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        if not self.interruption.done():
            self.interruption.set_result(client_left())


def _emptied(body: bytearray) -> Json:
    try:
        return parse_object(body)
    finally:
        body.clear()


class _Endpoint(ABC):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as held:
            exchange, refusal = Exchange(self._service, Request(scope, receive), send, held), None
            try:
                await self._answer(exchange)
            except (ApiError, HeadraceError) as error:
                refusal = as_api_error(error.with_traceback(None))
                if exchange.run:
                    exchange.run.fail(refusal)
                await error_response(refusal, scope["path"])(scope, receive, send)
            if exchange.run:
                self._service.metrics.observe(exchange.run)
            summary = _summary(exchange, refusal)
            logger.info("%s %s: %s", scope["path"], self._service.name, summary)

    @abstractmethod
    async def _answer(self, exchange: Exchange) -> None: ...


class Computing(_Endpoint):
    """A route that generates nothing. `compute` may make the service's `most_tokens` tokens."""

    def __init__(self, service: Service, compute: Callable[[Service, Json], Json]) -> None:
        super().__init__(service)
        self._compute = compute

    async def _answer(self, exchange: Exchange) -> None:
        def compute(body: Json) -> bytes:
            return dumps(self._compute(service, body)).encode()

        service = self._service
        answer = await exchange.prepare(compute, 2 * _TOKEN_BYTES)  # each is written out too
        exchange.lease.resize(_REQUEST_BYTES + len(answer))
        request = exchange.request
        response = Response(answer, media_type="application/json")
        await response(request.scope, request.receive, exchange.send)


class Pooling(_Endpoint):
    """A route that reads prompts, and answers with a few numbers for each."""

    def __init__(
        self,
        service: Service,
        translate: Callable[[Service, Json], tuple[PoolingJob, Callable[[Floats], Json]]],
    ) -> None:
        super().__init__(service)
        self._translate = translate

    async def _answer(self, exchange: Exchange) -> None:
        service, held = self._service, exchange.held
        job, answer = await exchange.prepare(partial(self._translate, service))
        queued = (_TOKEN_BYTES + _CHOICE_TOKEN_BYTES) * job.tokens
        exchange.lease.resize(_REQUEST_BYTES + exchange.kept_bytes + queued)
        numbers = 4 * len(job.prompts) + _WRITTEN_NUMBER_BYTES
        held.enter_context(Lease(service.allowance.replies)).resize(numbers * job.width)
        results = np.empty((len(job.prompts), job.width), np.float32)
        salt = caller_of(exchange.request.scope) or ""
        with closing(pooling_steps(service.engine, job, results, salt, shed_load=True)) as steps:
            for step in steps:
                await exchange.unless_interrupted(asyncio.wrap_future(step))
        exchange.outcome = f"{job.tokens} tokens in {len(job.prompts)} inputs; answered"
        await send_json(exchange.send, answer(results))


class Generating(_Endpoint, Generic[Body]):
    def __init__(
        self,
        service: Service,
        shape: type[Body],
        translate: Callable[[Body, Service], tuple[Job, Writer]],
    ) -> None:
        super().__init__(service)
        self._shape, self._translate = shape, translate

    async def _answer(self, exchange: Exchange) -> None:
        service, held = self._service, exchange.held

        def prepare(parsed: Json) -> tuple[list[Choice], Writer, bool]:
            body = self._shape.model_validate(parsed)
            body._caller = caller_of(exchange.request.scope) or ""
            for name in (body.model_extra or {}).keys() - BOOKKEEPING:
                service.note_skipped("parameter", name)
            job, writer = self._translate(body, service)
            if body.samplers:
                job = with_samplers(job, body.samplers, service.processor)
            choices = service.processor.choices(job, service.most_tokens)
            return writer.adapt(choices), writer, body.stream

        choices, writer, stream = await exchange.prepare(prepare)
        exchange.lease.resize(_REQUEST_BYTES + exchange.kept_bytes + _queued_bytes(choices))
        run = exchange.run = service.start(choices)
        held.callback(run.fail, client_left())
        exchange.interruption.add_done_callback(lambda why: run.fail(why.result()))
        held.callback(asyncio.create_task(_log_progress(run)).cancel)
        if stream:
            await send_stream(exchange.send, run, writer, service.settings.keep_alive_seconds)
        else:
            lease = held.enter_context(Lease(service.allowance.replies))
            await send_whole(exchange.send, run, writer, lease)


def _queued_bytes(choices: Sequence[Choice]) -> int:
    total = 0
    for choice in choices:
        request = choice.request
        scores = 0 if request.prompt_logprobs is None else Scored.nbytes(request.prompt_logprobs)
        total += choice.usage.prompt_tokens * (_TOKEN_BYTES + scores)
        total += _CHOICE_BYTES + _CHOICE_TOKEN_BYTES * len(request.prompt)
        total += _CONSTRAINT_BYTES if request.constraint else 0
    images = {placed.image for choice in choices for placed in choice.request.images}
    return total + sum(len(image.data) for image in images)


async def _log_progress(run: Run) -> None:
    while run.first_token_at is None:
        await asyncio.sleep(_PROGRESS_SECONDS)
        if run.first_token_at is None and (read := run.progress):
            logger.info("reading %d prompt tokens: %.0f%%", read.prompt_tokens, 100 * read.fraction)


def _summary(exchange: Exchange, refusal: ApiError | None) -> str:
    """With none of the client's text, which an error's message may quote."""
    run = exchange.run
    error = refusal or (run.failure if run else None)
    ending = exchange.outcome
    if error:
        ending = (
            error.message if error.status >= 499 else f"{error.status} {error.code or 'refused'}"
        )
    elif run:
        ending = ", ".join(sorted({choice.end.reason for choice in run.choices if choice.end}))
    if not run:
        return ending
    usage = run.usage

    def speed(tokens: int, seconds: float) -> str:
        return f" at {tokens / seconds:.1f}/s" if seconds else ""

    prefill = speed(usage.prompt_tokens - usage.cached_tokens, usage.prefill_seconds)
    return (
        f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached){prefill}, "
        f"{usage.output_tokens} generated{speed(usage.output_tokens - 1, usage.decode_seconds)}, "
        f"{perf_counter() - run.started:.1f} s; {ending}"
    )
