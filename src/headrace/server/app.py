"""The routes of a server of one model."""

import math

from prometheus_client import generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from headrace.server import embeddings, information
from headrace.server.anthropic import messages
from headrace.server.catalog import Catalog
from headrace.server.endpoints import Computing, Generating, Pooling
from headrace.server.http.errors import ApiError
from headrace.server.http.guard import caller_of
from headrace.server.http.listening import HttpServer
from headrace.server.http.replies import json_response
from headrace.server.llamacpp import completion as llamacpp
from headrace.server.llamacpp.information import apply_template
from headrace.server.metrics import metrics_response
from headrace.server.ollama import generation as ollama
from headrace.server.openai import chat_completions, completions, responses
from headrace.server.routing import reporting, routed, with_and_without_v1
from headrace.server.service import Service
from headrace.server.web.state import page_state

_GENERATING = {
    **with_and_without_v1(
        {
            "/chat/completions": (chat_completions.Body, chat_completions.translate),
            "/completions": (completions.Body, completions.translate),
            "/responses": (responses.Body, responses.translate),
        }
    ),
    "/v1/messages": (messages.Body, messages.translate),
    "/api/chat": (ollama.ChatBody, ollama.translate_chat),
    "/api/generate": (ollama.GenerateBody, ollama.translate_generate),
    "/completion": (llamacpp.Body, llamacpp.translate),
    "/infill": (llamacpp.InfillBody, llamacpp.translate_infill),
}
_COMPUTING = {
    "/v1/messages/count_tokens": information.count_tokens,
    "/tokenize": information.tokenize,
    "/detokenize": information.detokenize,
    "/apply-template": apply_template,
}
_POOLING = {
    **with_and_without_v1({"/embeddings": embeddings.embeddings, "/rerank": embeddings.rerank}),
    "/v2/rerank": embeddings.rerank,
    "/api/embed": embeddings.ollama_embed,
    "/api/embeddings": embeddings.ollama_embeddings,
}
MODEL_PATHS = (*_GENERATING, *_COMPUTING, *_POOLING)  # which need the model in memory


def http_server(service: Service) -> HttpServer:
    return HttpServer(create_app(service), service.settings, service.interrupt_all)


def create_app(service: Service) -> ASGIApp:
    async def metrics(request: Request) -> Response:
        return metrics_response(generate_latest(service.metrics.registry))

    async def health(request: Request) -> Response:
        if problem := service.engine.status().problem:
            # The cause may name files, which is not for those without a key.
            raise ApiError(503, "unhealthy" if caller_of(request.scope) is None else problem)
        return json_response({"status": "ok"})

    posts: dict[str, ASGIApp] = {
        **{path: Generating(service, *route) for path, route in _GENERATING.items()},
        **{path: Computing(service, compute) for path, compute in _COMPUTING.items()},
        **{path: Pooling(service, translate) for path, translate in _POOLING.items()},
    }
    state = reporting(lambda _: page_state(service))
    gets = {"/health": health, "/ui/state": state, "/metrics": metrics}
    catalog = Catalog([service.card], stays=lambda _: math.inf)
    return routed(posts, gets, catalog, service.settings, service.metrics.responses)
