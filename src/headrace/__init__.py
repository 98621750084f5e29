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
    "Logprob",
    "ModelError",
    "RequestError",
    "Stats",
    "Stream",
    "ToolCall",
]

if TYPE_CHECKING:
    from headrace.engine.requests import Stats
    from headrace.frontend.stream import Chunk, Completion, Logprob, Stream, ToolCall
    from headrace.llm import LLM
else:
    # Every command imports this package, and most need none of these.
    _HOMES = {
        "LLM": "llm",
        "Chunk": "frontend.stream",
        "Completion": "frontend.stream",
        "Stream": "frontend.stream",
        "Logprob": "frontend.stream",
        "ToolCall": "frontend.stream",
        "Stats": "engine.requests",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        return getattr(import_module(f"headrace.{_HOMES[name]}"), name)
