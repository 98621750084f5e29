"""The routes, and what every request passes through."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.errors import HeadraceError
from headrace.server import information
from headrace.server.anthropic import messages
from headrace.server.fields import BOOKKEEPING, Generation
from headrace.server.http.bodies import parse_object, read_body
from headrace.server.http.errors import ApiError, as_api_error
from headrace.server.http.guard import Guard
from headrace.server.http.replies import Reply, Writer, error_response, json_response
from headrace.server.information import Json
from headrace.server.job import Job
from headrace.server.openai import chat_completions, completions, responses
from headrace.server.service import Service
from headrace.server.web.files import page_files
from headrace.server.web.state import page_state

Body = TypeVar("Body", bound=Generation)
Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(service: Service) -> ASGIApp:
    async def metrics(request: Request) -> Response:
        text = generate_latest(service.metrics.registry)
        return Response(text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    posts = {
        "/v1/chat/completions": _generating(
            service, chat_completions.Body, chat_completions.translate
        ),
        "/v1/completions": _generating(service, completions.Body, completions.translate),
        "/v1/responses": _generating(service, responses.Body, responses.translate),
        "/v1/messages": _generating(service, messages.Body, messages.translate),
        "/v1/messages/count_tokens": _computing(service, information.count_tokens),
        "/tokenize": _computing(service, information.tokenize),
        "/detokenize": _computing(service, information.detokenize),
    }
    page = page_files()
    gets = page | {
        "/v1/models": _reporting(service, information.models),
        "/v1/models/{name:path}": _reporting(service, information.model),
        "/health": _reporting(service, information.health),
        "/ui/state": _reporting(service, page_state),
        "/metrics": metrics,
    }
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    routes += [Route(path, endpoint) for path, endpoint in gets.items()]
    handled = (ApiError, HeadraceError, ValidationError, HTTPException, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _explain))
    guarded = Guard(app, service.settings, open_paths={"/health", *page})
    return _counting(guarded, service, {*posts, *gets})


def _generating(
    service: Service, shape: type[Body], translate: Callable[[Body, Service], tuple[Job, Writer]]
) -> Endpoint:
    def read(raw: bytes) -> tuple[Job, Writer, bool]:
        body = shape.model_validate(parse_object(raw))
        for name in (body.model_extra or {}).keys() - BOOKKEEPING:
            service.note_skipped("parameter", name)
        return *translate(body, service), body.stream

    async def endpoint(request: Request) -> Response:
        raw = await read_body(request)
        job, writer, stream = await service.off_loop(lambda: read(raw))
        return Reply(service, await service.start(job), writer, stream)

    return endpoint


def _computing(service: Service, compute: Callable[[Service, Json], Json]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        raw = await read_body(request)
        return json_response(await service.off_loop(lambda: compute(service, parse_object(raw))))

    return endpoint


def _reporting(service: Service, report: Callable[[Service], Json]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return json_response(report(service))

    return endpoint


async def _explain(request: Request, error: Any) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {path[:200]}")
    elif not isinstance(error, ApiError | HeadraceError | ValidationError):
        error = ApiError(500, "the server met an unexpected error; its log has the details")
    return error_response(as_api_error(error), path)


def _counting(app: ASGIApp, service: Service, known_paths: set[str]) -> ASGIApp:
    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        def count(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                route = scope["path"] if scope["path"] in known_paths else "other"
                service.metrics.responses.labels(route, message["status"]).inc()
            return send(message)

        await app(scope, receive, count)

    return counted
