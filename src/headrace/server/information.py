"""The routes that generate nothing: models, tokens, health and the engine's state."""

from datetime import UTC, datetime
from typing import Any

from pydantic import AliasChoices, Field, StrictInt

from headrace.errors import RequestError
from headrace.server.anthropic import messages
from headrace.server.fields import Shape
from headrace.server.http.errors import ApiError
from headrace.server.openai import chat_completions
from headrace.server.service import Service

Json = dict[str, Any]


class _Text(Shape):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content"))
    add_special: bool = Field(
        False, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )


class _Tokens(Shape):
    tokens: list[StrictInt]


def model(service: Service) -> Json:
    """OpenAI's fields and Anthropic's, and the context under each name that clients look for."""
    limits = ("max_model_len", "context_length", "max_input_tokens")
    return {
        "id": service.name,
        "object": "model",
        "created": service.created,
        "owned_by": "headrace",
        "type": "model",
        "display_name": service.name,
        "created_at": datetime.fromtimestamp(service.created, UTC).isoformat(),
        "lifecycle": "active",
        **dict.fromkeys(limits, service.engine.context),
    }


def models(service: Service) -> Json:
    page = {"has_more": False, "first_id": service.name, "last_id": service.name}
    return {"object": "list", "data": [model(service)], **page}


def health(service: Service) -> Json:
    if problem := service.engine.status().problem:
        raise ApiError(503, problem)
    return {"status": "ok"}


def tokenize(service: Service, body: Json) -> Json:
    if "messages" in body:
        chat = chat_completions.read_chat(chat_completions.Body.model_validate(body), service)
        tokens = service.preparer.chat_prompt(chat).token_ids
    else:
        text = _Text.model_validate(body)
        service.preparer.check_length(len(text.prompt))
        tokens = service.text.tokenizer.encode(text.prompt, text.add_special)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.engine.context}


def detokenize(service: Service, body: Json) -> Json:
    tokens, tokenizer = _Tokens.model_validate(body).tokens, service.text.tokenizer
    service.preparer.check_length(len(tokens))
    size = max(tokenizer.size, service.engine.model.vocabulary_size)
    if any(not 0 <= token < size for token in tokens):
        raise RequestError(f"token ids run from 0 to {size - 1}")
    text = tokenizer.decode(tokens, keep_special=True)
    return {"prompt": text, "content": text}  # vLLM's name, and llama.cpp's


def count_tokens(service: Service, body: Json) -> Json:
    chat = messages.read_chat(messages.Body.model_validate(body), service)
    return {"input_tokens": len(service.preparer.chat_prompt(chat).token_ids)}
