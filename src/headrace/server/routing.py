"""What a server of one model and a supervisor of several have in common: the guard, the page,
and the routes that need no model in memory."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from prometheus_client import Counter
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.server import information
from headrace.server.allowance import Lease, Pool
from headrace.server.catalog import Catalog
from headrace.server.http.bodies import Json, parse_object, read_body
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.http.guard import Guard
from headrace.server.http.replies import Endpoint, error_response, json_response
from headrace.server.llamacpp.information import props
from headrace.server.ollama import information as ollama
from headrace.server.settings import Settings
from headrace.server.web.files import page_files
from headrace.sizes import KIB

logger = logging.getLogger("headrace.server")

_SMALL_BODIES_BYTES = 64 * KIB


def routed(
    posts: Mapping[str, ASGIApp],
    gets: Mapping[str, Endpoint],
    catalog: Catalog,
    settings: Settings,
    responses: Counter,
) -> ASGIApp:
    """The app with these routes and the shared ones. `responses` counts by route and status."""
    page = page_files()
    gets = {**page, **gets, **_listings(catalog)}
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    routes += [Route(path, endpoint) for path, endpoint in gets.items()]
    routes += [Route("/api/show", _showing(catalog, settings), methods=["POST"])]
    routes += [Route(path, _refuse, methods=["POST", "DELETE"]) for path in ollama.REFUSED_ROUTES]
    paths = {route.path for route in routes}
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), partial(_explain, paths))
    app = Starlette(routes=routes, exception_handlers=handlers)
    guarded = Guard(app, settings, open_paths={"/health", *page})
    return _counting(guarded, responses, paths)


def with_and_without_v1(routes: dict[str, Any]) -> dict[str, Any]:
    """People leave it off their clients' base URL."""
    return {prefix + path: route for path, route in routes.items() for prefix in ("/v1", "")}


def reporting(report: Callable[[Request], Json]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return json_response(report(request))

    return endpoint


def _listings(catalog: Catalog) -> dict[str, Endpoint]:
    def one_model(request: Request) -> Json:
        return information.model(catalog.find(request.path_params["name"]))

    def properties(request: Request) -> Json:
        card = catalog.find(request.query_params.get("model", ""))
        return props(card, loaded=catalog.stays(card) is not None)

    openai = {"/models": lambda _: information.models(catalog), "/models/{name:path}": one_model}
    reports = with_and_without_v1(openai) | {
        "/props": properties,
        "/api/tags": lambda _: ollama.tags(catalog),
        "/api/ps": lambda _: ollama.running(catalog),
        "/api/version": lambda _: ollama.api_version(),
    }
    return {path: reporting(report) for path, report in reports.items()}


def _showing(catalog: Catalog, settings: Settings) -> Endpoint:
    room = Pool(_SMALL_BODIES_BYTES, "questions about models", "Send less")

    async def endpoint(request: Request) -> Response:
        with Lease(room) as lease:
            body = parse_object(await read_body(request, lease, settings.upload_seconds))
        name = body.get("model") or body.get("name") or ""
        return json_response(ollama.show(catalog.find(str(name))))

    return endpoint


async def _refuse(request: Request) -> Response:
    path = request.scope["path"]
    raise unsupported(path, ollama.REFUSED_ROUTES[path])


async def _explain(known_paths: set[str], request: Request, error: Any) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path[:200]}"
        meant = max(filter(path.endswith, known_paths - {"/"}), key=len, default=path)
        if meant != path:
            message += f". The route is {meant}, so shorten the client's base URL."
            logger.info("%s: 404, since the client's base URL is too long", meant)
        error = ApiError(error.status_code, message)
    elif not isinstance(error, ApiError):
        error = ApiError(500, "the server met an unexpected error; its log has the details")
    return error_response(error, path)


def _counting(app: ASGIApp, responses: Counter, known_paths: set[str]) -> ASGIApp:
    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        def count(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                route = scope["path"] if scope["path"] in known_paths else "other"
                responses.labels(route, message["status"]).inc()
            return send(message)

        await app(scope, receive, count)

    return counted
