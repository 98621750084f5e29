"""The routes, and what every request passes through."""

from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.server import information
from headrace.server.anthropic import messages
from headrace.server.endpoints import Computing, Generating, Json
from headrace.server.http.errors import ApiError
from headrace.server.http.guard import Guard, caller_of
from headrace.server.http.listening import HttpServer
from headrace.server.http.replies import error_response, json_response
from headrace.server.openai import chat_completions, completions, responses
from headrace.server.service import Service
from headrace.server.web.files import page_files
from headrace.server.web.state import page_state

Endpoint = Callable[[Request], Awaitable[Response]]


def http_server(service: Service) -> HttpServer:
    return HttpServer(create_app(service), service.settings, service.interrupt_all)


def create_app(service: Service) -> ASGIApp:
    async def metrics(request: Request) -> Response:
        text = generate_latest(service.metrics.registry)
        return Response(text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def health(request: Request) -> Response:
        if problem := service.engine.status().problem:
            # The cause may name files, which is not for those without a key.
            raise ApiError(503, "unhealthy" if caller_of(request.scope) is None else problem)
        return json_response({"status": "ok"})

    openai_posts: dict[str, ASGIApp] = {
        "/chat/completions": Generating(service, chat_completions.Body, chat_completions.translate),
        "/completions": Generating(service, completions.Body, completions.translate),
        "/responses": Generating(service, responses.Body, responses.translate),
    }
    openai_gets = {
        "/models": _reporting(service, information.models),
        "/models/{name:path}": _reporting(service, information.model),
    }
    posts = _with_and_without_v1(openai_posts) | {
        "/v1/messages": Generating(service, messages.Body, messages.translate),
        "/v1/messages/count_tokens": Computing(service, information.count_tokens),
        "/tokenize": Computing(service, information.tokenize),
        "/detokenize": Computing(service, information.detokenize),
    }
    page = page_files()
    gets = {
        **page,
        **_with_and_without_v1(openai_gets),
        "/health": health,
        "/ui/state": _reporting(service, page_state),
        "/metrics": metrics,
    }
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    routes += [Route(path, endpoint) for path, endpoint in gets.items()]
    handled = (ApiError, HTTPException, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _explain))
    guarded = Guard(app, service.settings, open_paths={"/health", *page})
    return _counting(guarded, service, {*posts, *gets})


def _with_and_without_v1(routes: dict[str, Any]) -> dict[str, Any]:
    """People leave it off their clients' base URL."""
    return {prefix + path: route for path, route in routes.items() for prefix in ("/v1", "")}


def _reporting(service: Service, report: Callable[[Service], Json]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return json_response(report(service))

    return endpoint


async def _explain(request: Request, error: Any) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {path[:200]}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "the server met an unexpected error; its log has the details")
    return error_response(error, path)


def _counting(app: ASGIApp, service: Service, known_paths: set[str]) -> ASGIApp:
    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        def count(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                route = scope["path"] if scope["path"] in known_paths else "other"
                service.metrics.responses.labels(route, message["status"]).inc()
            return send(message)

        await app(scope, receive, count)

    return counted
