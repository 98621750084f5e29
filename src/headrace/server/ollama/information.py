"""Ollama's routes about models."""

from datetime import UTC, datetime, timedelta
from importlib.metadata import version

from headrace.server.card import ModelCard
from headrace.server.catalog import Catalog
from headrace.server.http.bodies import Json

# Clients choose features by this, so it is the release of Ollama whose requests are understood.
_API_VERSION = "0.12.11"
_FOR_EVER = timedelta(days=100 * 365).total_seconds()

_MANAGING = "choose models with `headrace pull`, `headrace rm` and `headrace serve`"
REFUSED_ROUTES = {
    f"/api/{verb}": _MANAGING for verb in ("pull", "push", "create", "copy", "delete")
}


def api_version() -> Json:
    return {"version": _API_VERSION, "headrace": version("headrace")}


def tags(catalog: Catalog) -> Json:
    return {"models": [_entry(card) | {"size": card.weights.nbytes} for card in catalog.cards]}


def running(catalog: Catalog) -> Json:
    models = []
    for card in catalog.cards:
        if (seconds := catalog.stays(card)) is not None:
            stay = timedelta(seconds=min(_FOR_EVER, seconds))
            sizes = {"size": card.ram + card.vram, "size_vram": card.vram}
            expiry = {"expires_at": (datetime.now(UTC) + stay).isoformat()}
            models.append(_entry(card) | sizes | expiry | {"context_length": card.context})
    return {"models": models}


def show(card: ModelCard) -> Json:
    able = {"embedding": card.embeds, "completion": card.generates}
    if card.generates:
        able |= {"tools": bool(card.template), "thinking": card.thinks, "insert": card.infills}
        able["vision"] = card.sees
    return _entry(card) | {
        "template": card.template or "",
        "parameters": f"num_ctx {card.context}",
        "capabilities": [name for name, present in able.items() if present],
        "model_info": {
            "general.architecture": card.architecture,
            "general.basename": card.name,
            "general.parameter_count": card.weights.parameters,
            f"{card.architecture}.context_length": card.context,
        },
    }


def _entry(card: ModelCard) -> Json:
    count = card.weights.parameters
    return {
        "name": card.name,
        "model": card.name,
        "modified_at": datetime.fromtimestamp(card.created, UTC).isoformat(),
        "digest": card.weights.digest,
        "details": {
            "parent_model": "",
            "format": card.weights.format,
            "family": card.architecture,
            "families": [card.architecture],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
            "quantization_level": card.weights.quant_type,
        },
    }
