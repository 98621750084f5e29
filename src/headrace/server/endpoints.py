"""The three kinds of POST that need the model, each within the memory set aside for requests."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Generic, TypeVar

import numpy as np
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
from headrace.server.exchange import TOKEN_BYTES, Exchange
from headrace.server.fields import BOOKKEEPING, Generation
from headrace.server.http.bodies import Json
from headrace.server.http.errors import ApiError, as_api_error
from headrace.server.http.guard import caller_of
from headrace.server.http.replies import dumps, send_json
from headrace.server.llamacpp.samplers import with_samplers
from headrace.server.sending import send_stream, send_whole
from headrace.server.service import Service
from headrace.server.writer import Writer

Body = TypeVar("Body", bound=Generation)


_CHOICE_BYTES, _CHOICE_TOKEN_BYTES = 8192, 24  # its parser; the engine's copies of its prompt
_CONSTRAINT_BYTES = 65_536
_WRITTEN_NUMBER_BYTES = 96  # of the one vector that is being written as JSON


class _Endpoint(ABC):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as held:
            exchange = Exchange(self._service, Request(scope, receive), send, held)
            try:
                await self._answer(exchange)
            except (ApiError, HeadraceError) as error:
                await exchange.refuse(as_api_error(error.with_traceback(None)))
            exchange.report()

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
        answer = await exchange.prepare(compute, 2 * TOKEN_BYTES)  # each is written out too
        exchange.hold(len(answer))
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
        queued = (TOKEN_BYTES + _CHOICE_TOKEN_BYTES) * job.tokens
        exchange.hold(exchange.kept_bytes + queued)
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
        exchange.hold(exchange.kept_bytes + _queued_bytes(choices))
        run = exchange.start(choices)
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
        total += choice.usage.prompt_tokens * (TOKEN_BYTES + scores)
        total += _CHOICE_BYTES + _CHOICE_TOKEN_BYTES * len(request.prompt)
        total += _CONSTRAINT_BYTES if request.constraint else 0
    images = {placed.image for choice in choices for placed in choice.request.images}
    return total + sum(len(image.data) for image in images)
