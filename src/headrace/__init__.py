"""Run mixture-of-experts language models larger than your GPU or your RAM."""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace.errors import (
    BudgetError,
    ContextLengthError,
    DeviceError,
    HeadraceError,
    InferenceError,
    ModelError,
    RequestError,
)

__all__ = [
    "LLM",
    "BudgetError",
    "Chunk",
    "Completion",
    "ContextLengthError",
    "DeviceError",
    "HeadraceError",
    "InferenceError",
    "ModelError",
    "RequestError",
    "Stats",
    "Stream",
]

if TYPE_CHECKING:
    from headrace.engine.requests import Stats
    from headrace.frontend.completion import Chunk, Completion, Stream
    from headrace.llm import LLM
else:
    # Every command imports this package, and most need none of these.
    _HOMES = {
        "LLM": "llm",
        "Chunk": "frontend.completion",
        "Completion": "frontend.completion",
        "Stream": "frontend.completion",
        "Stats": "engine.requests",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        return getattr(import_module(f"headrace.{_HOMES[name]}"), name)
