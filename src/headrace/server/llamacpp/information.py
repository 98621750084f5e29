"""llama.cpp's /props and /apply-template."""

from dataclasses import asdict
from importlib.metadata import version

from headrace.frontend.job import NO_LIMIT
from headrace.server.card import ModelCard
from headrace.server.http.bodies import Json
from headrace.server.openai import chat_completions
from headrace.server.service import Service


def props(card: ModelCard, loaded: bool) -> Json:
    params = asdict(card.sampling)
    params["repeat_penalty"] = params.pop("repetition_penalty")
    params["seed"] = -1 if card.sampling.seed is None else card.sampling.seed
    params["n_predict"] = card.max_tokens or NO_LIMIT
    return {
        "default_generation_settings": {"n_ctx": card.context, "params": params},
        "total_slots": card.sequences,
        "model_alias": card.name,
        "model_path": card.name,  # clients show it as the name; the path is the operator's
        "chat_template": card.template or "",
        "modalities": {"vision": card.sees, "audio": False},
        "build_info": f"headrace {version('headrace')}",
        "is_sleeping": not loaded,
    }


def apply_template(service: Service, body: Json) -> Json:
    token_ids = chat_completions.prompt_ids(body, service)
    return {"prompt": service.text.tokenizer.decode(token_ids, keep_special=True)}
