"""The supervisor's routes. Only a request that needs a model loads it, or keeps it loaded."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import httpx
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from headrace.server.app import MODEL_PATHS
from headrace.server.card import ModelCard
from headrace.server.catalog import Catalog
from headrace.server.forwarding import key_headers
from headrace.server.http.replies import json_response
from headrace.server.metrics import metrics_response
from headrace.server.routing import reporting, routed
from headrace.server.settings import Settings
from headrace.server.supervisor.metrics import Metrics
from headrace.server.supervisor.pool import ModelPool, ServedModel
from headrace.server.supervisor.proxy import Proxy
from headrace.server.web.state import offer

_PEEK_SECONDS = 5


def create_app(served: Sequence[ServedModel], pool: ModelPool, settings: Settings) -> ASGIApp:
    models = {model.card.name: model for model in served}
    names = list(models)
    own_metrics = Metrics(names, pool)

    def stays(card: ModelCard) -> float | None:
        stay = pool.loaded(card.name)
        return stay.seconds_left if stay else None

    async def peek(name: str, request: Request) -> httpx.Response | None:
        """The answer of a model's worker to the same request, if it has a worker that answers."""
        if (stay := pool.loaded(name)) and stay.worker:
            path, headers = request.scope["path"], key_headers(request.scope)
            with suppress(httpx.HTTPError):
                reply = await stay.worker.client.get(path, headers=headers, timeout=_PEEK_SECONDS)
                return reply.raise_for_status()
        return None

    async def metrics(request: Request) -> Response:
        replies = await asyncio.gather(*(peek(name, request) for name in names))
        scraped = {name: one.text for name, one in zip(names, replies, strict=True) if one}
        return metrics_response(own_metrics.merged(scraped))

    async def page_state(request: Request) -> Response:
        # A chat that the browser kept may name a model that is no longer served.
        asked = request.query_params.get("model", "")
        name = asked if asked in models else names[0]
        reply = await peek(name, request)
        engine = reply.json()["engine"] if reply else None
        state = offer(names, models[name].card) | {"engine": engine}
        return json_response(state | {"loading": name in pool.current and not engine})

    catalog = Catalog([model.card for model in served], stays)
    posts = dict.fromkeys(MODEL_PATHS, Proxy(models, catalog, pool, settings))
    health = reporting(lambda _: {"status": "ok"})
    gets = {"/health": health, "/ui/state": page_state, "/metrics": metrics}
    return routed(posts, gets, catalog, settings, own_metrics.responses)
