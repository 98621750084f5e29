"""The routes that generate nothing: models and tokens."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import StrictInt

from headrace.server.anthropic import messages
from headrace.server.card import ModelCard
from headrace.server.catalog import Catalog
from headrace.server.fields import Items, Shape, aliased
from headrace.server.http.bodies import Json
from headrace.server.http.errors import ApiError
from headrace.server.openai import chat_completions
from headrace.server.service import Service


class _Text(Shape):
    prompt: str = aliased("prompt", "content", default=...)
    add_special: bool = aliased("add_special_tokens", "add_special", default=False)
    parse_special: Literal[True] = True
    with_pieces: Literal[False] = False
    return_token_strs: Literal[False] = False


class _Tokens(Shape):
    tokens: Items[StrictInt]


def model(card: ModelCard) -> Json:
    """OpenAI's fields and Anthropic's, and the context under each name that clients look for."""
    limits = ("max_model_len", "context_length", "max_input_tokens")
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "headrace",
        "type": "model",
        "display_name": card.name,
        "created_at": datetime.fromtimestamp(card.created, UTC).isoformat(),
        "lifecycle": "active",
        **dict.fromkeys(limits, card.context),
    }


def models(catalog: Catalog) -> Json:
    cards = catalog.cards
    page = {"has_more": False, "first_id": cards[0].name, "last_id": cards[-1].name}
    return {"object": "list", "data": list(map(model, cards)), **page}


def tokenize(service: Service, body: Json) -> Json:
    if "messages" in body:
        tokens = chat_completions.prompt_ids(body, service)
    else:
        text = _Text.model_validate(body)
        tokens = service.processor.encode(text.prompt, text.add_special, service.most_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.engine.context}


def detokenize(service: Service, body: Json) -> Json:
    tokens = _Tokens.model_validate(body).tokens
    if len(tokens) > service.most_tokens:
        raise ApiError(400, f"send at most {service.most_tokens} tokens", param="tokens")
    text = service.processor.decode(tokens, service.engine.model.vocabulary_size)
    return {"prompt": text, "content": text}  # vLLM's name, and llama.cpp's


def count_tokens(service: Service, body: Json) -> Json:
    chat = messages.read_chat(messages.Body.model_validate(body), service)
    return {"input_tokens": len(service.processor.chat_prompt(chat, service.most_tokens).token_ids)}
