"""What Ollama's two generating routes have in common: `options`, `format` and `keep_alive`."""

import math
import re
from contextlib import suppress
from dataclasses import fields
from typing import Any, Literal

from pydantic import Field, model_validator

from headrace.engine.requests import SamplingParams
from headrace.frontend.job import NO_LIMIT, Chat, Job
from headrace.server.fields import ChatFields, Format
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.service import Service
from headrace.server.settings import MAX_TOP_LOGPROBS

# These mean what they do in a request to any other route, which honours or refuses them.
_SHARED = {
    *("num_predict", "max_tokens", "stop", "repeat_penalty", "tfs_z", "mirostat", "num_ctx"),
    "reasoning_effort",
    *(field.name for field in fields(SamplingParams)),
}
# These tune only what is refused: Mirostat, and shifting a full context.
_INERT = {"mirostat_tau", "mirostat_eta", "num_keep"}
# These are settled when the server starts. Each has Ollama's default, and what to do instead.
_FIXED: dict[str, tuple[Any, str]] = {
    "num_gpu": (-1, "start the server with --vram or --device"),
    "main_gpu": (0, "start the server with CUDA_VISIBLE_DEVICES"),
    "low_vram": (False, "start the server with --vram"),
    "num_thread": (0, "start the server with --threads"),
    "num_batch": (512, "start the server with --chunk"),
    "f16_kv": (True, "start the server with --kv-type"),
    "draft_num_predict": (0, "start the server with --speculate"),
    "use_mmap": (True, "start the server with --ram"),
    "use_mlock": (False, "start the server with --ram"),
    "penalize_newline": (True, "leave it out"),
    **dict.fromkeys(
        ("numa", "logits_all", "vocab_only", "embedding_only"), (False, "leave it out")
    ),
}
_REFUSED = {
    "template": "start the server with --chat-template",
    "context": "send the conversation to /api/chat",
    "shift": "a reply ends when the context is full",
    **dict.fromkeys(("width", "height", "steps", "runner", "_debug_render_only"), "leave it out"),
}

_MOST_BIASES = 1024
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_SPAN = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h|$)")
_YEAR = 365 * 24 * 3600


def keep_alive_seconds(value: Any) -> float | None:
    """From a number, or a duration as Go writes it, such as "1h30m". Negative means for ever."""
    match value:
        case None:
            return None
        case int() | float() if not isinstance(value, bool):
            seconds = value
        case str() if 0 < len(spans := value.removeprefix("-")) < 64 and not _SPAN.sub("", spans):
            seconds = sum(float(number) * _UNITS[unit] for number, unit in _SPAN.findall(spans))
            seconds *= 1 if spans == value else -1
        case _:
            raise ApiError(400, 'keep_alive: give seconds, or a duration such as "10m"')
    return seconds if 0 <= seconds < _YEAR else math.inf


class OllamaFields(ChatFields):
    stream: bool = True
    n: Literal[1] = 1
    format: Literal["", "json"] | dict[str, Any] = ""
    keep_alive: Any = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    num_ctx: int = 0

    @model_validator(mode="before")
    @classmethod
    def _lift_options(cls, body: dict[str, Any]) -> dict[str, Any]:
        for name, remedy in _REFUSED.items():
            if body.pop(name, None):
                raise unsupported(name, remedy)
        if not isinstance(options := body.pop("options", None) or {}, dict):
            raise ApiError(400, "options: give an object", param="options")
        for name, value in options.items():
            if value is None or name in _INERT:
                continue
            if name == "logit_bias" and isinstance(value, str):  # Open WebUI's "15:10, 20:-5"
                pairs = (pair.split(":") for pair in value.split(",", _MOST_BIASES))
                with suppress(ValueError):
                    value = [(int(token), float(bias)) for token, bias in pairs]
            if name in _SHARED:
                body[name] = NO_LIMIT if (name, value) == ("num_predict", 0) else value
            elif name not in _FIXED:
                raise unsupported(f"options.{name[:80]}")
            elif value != _FIXED[name][0]:
                raise unsupported(f"options.{name}", _FIXED[name][1])
        return body

    def conversation(self, messages: list[dict[str, Any]], service: Service, **more: Any) -> Chat:
        if self.think not in (None, False, "none") and not service.card.thinks:
            raise unsupported("think", "this model does not support thinking")
        self.truncation = "auto" if self.truncate else "disabled"
        return self.chat(messages, **more)

    def answering(self, prompt: Chat | list[str], service: Service) -> Job:
        """With no prompt, the client only waits for the model to be ready."""
        if keep_alive_seconds(self.keep_alive) == 0 and not service.settings.unloads:
            remedy = "a lone model is unloaded only if the server has --idle-seconds"
            raise unsupported("a keep_alive of 0", remedy)
        if self.num_ctx > (context := service.processor.context):
            remedy = f"the context is {context} tokens. Ask for no more, or raise --context"
            raise unsupported(f"a num_ctx of {self.num_ctx}", remedy)
        if not prompt:
            return Job([[0]], max_tokens=0, use_cache=False)
        schema = self.format if isinstance(self.format, dict) else None
        wanted = Format.model_validate({"type": "json_object", "schema": schema})
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return self.job(prompt, None if self.format == "" else wanted, logprobs=logprobs)
