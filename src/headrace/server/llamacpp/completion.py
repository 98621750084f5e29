"""llama.cpp's /completion and /infill."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, StrictInt, StrictStr

from headrace.errors import PromptTooLongError
from headrace.frontend.choice import Choice
from headrace.frontend.events import Answer, Ended, Event, Scored, Usage
from headrace.frontend.job import Job
from headrace.server.fields import Generation, Items, Shape, aliased
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.llamacpp.fim import Snippet, infilling
from headrace.server.llamacpp.lines import LineLimited
from headrace.server.logprobs import scored_entry
from headrace.server.service import Service
from headrace.server.settings import MAX_TOP_LOGPROBS
from headrace.server.writer import Writer, data_event
from headrace.text import Content


class _Fields(Generation):
    n: Literal[1] = aliased("n", "n_cmpl", default=1)
    n_probs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)  # its other name
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = 0
    response_fields: Items[str] = Field(default_factory=list, max_length=64)
    return_tokens: Literal[False] = False

    def completing(self, token_ids: list[int]) -> Job:
        return self.job([token_ids], logprobs=self.n_probs or self.logprobs or None)


class Body(_Fields):
    prompt: StrictStr | Items[StrictInt | StrictStr]


class _Snippet(Shape):
    filename: str = "tmp"
    text: str


class InfillBody(_Fields):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Items[_Snippet] = Field(default_factory=list)
    prompt: str = ""  # the start of the cursor's line


def translate(body: Body, service: Service) -> tuple[Job, "CompletionWriter"]:
    processor = service.processor
    parts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if len(parts) > 1 and all(isinstance(part, str) for part in parts):
        raise unsupported("a list of prompts", "send it to /v1/completions")
    token_ids: list[int] = []
    for index, part in enumerate(parts):
        token_ids += processor.encode(part, not index) if isinstance(part, str) else [part]
        if len(token_ids) > processor.context:
            raise PromptTooLongError(f"over {processor.context}", processor.context)
    return body.completing(token_ids), CompletionWriter(body, service)


def translate_infill(body: InfillBody, service: Service) -> tuple[Job, "CompletionWriter"]:
    snippets = [Snippet(extra.filename, extra.text) for extra in body.input_extra]
    prefix = body.input_prefix + body.prompt
    job = infilling(body.completing([]), service.processor, prefix, body.input_suffix, snippets)
    return job, CompletionWriter(body, service)


class CompletionWriter(Writer):
    def __init__(self, body: _Fields, service: Service) -> None:
        self._model, self._bytes_of = service.name, service.token_bytes
        self._wanted, self._scores = body.response_fields, bool(body.n_probs or body.logprobs)
        self._least_indent = body.n_indent
        self._seconds = body.t_max_predict_ms / 1000 if body.t_max_predict_ms > 0 else math.inf
        self._end = Ended("stop")

    def adapt(self, choices: list[Choice]) -> list[Choice]:
        if not self._least_indent and math.isinf(self._seconds):
            return choices
        return [LineLimited(choice, self._least_indent, self._seconds) for choice in choices]

    def whole(self, answers: Sequence[Answer], usage: Usage) -> dict[str, Any]:
        (answer,) = answers
        scores = {"completion_probabilities": map(self._score, answer.scores)}
        return self._last(answer.content, answer.end, usage, scores if self._scores else {})

    def begin(self, usage: Usage) -> str:
        return ""

    def write(self, choice: int, event: Event) -> str:
        match event:
            case Content():
                return data_event({"content": event.text, "stop": False})
            case Scored():
                scores = [self._score(event)]
                return data_event(
                    {"content": "", "stop": False, "completion_probabilities": scores}
                )
            case Ended():
                self._end = event
        return ""

    def end(self, usage: Usage) -> str:
        return data_event(self._last("", self._end, usage, {}))

    def fail(self, error: ApiError) -> str:
        return data_event(error.for_openai())

    def _score(self, score: Scored) -> dict[str, Any]:
        entry = scored_entry(score, self._bytes_of)
        for other, (token, _) in zip(entry["top_logprobs"], score.top, strict=True):
            other["id"] = token
        return {"id": score.token, **entry}

    def _last(self, text: str, end: Ended, usage: Usage, more: dict[str, Any]) -> dict[str, Any]:
        computed = usage.prompt_tokens - usage.cached_tokens
        ending = "eos" if end.stop_string is None else "word"
        result = {
            "content": text,
            "stop": True,
            "model": self._model,
            "stop_type": "limit" if end.reason == "length" else ending,
            "stopping_word": end.stop_string or "",
            "truncated": end.context_full,
            "tokens_predicted": usage.output_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "timings": {
                "cache_n": usage.cached_tokens,
                **_timing("prompt", computed, computed, usage.prefill_seconds),
                # The first token comes with the prompt.
                **_timing(
                    "predicted", usage.output_tokens, usage.output_tokens - 1, usage.decode_seconds
                ),
            },
            **more,
        }
        if not self._wanted:
            return result
        named = result | {f"timings/{name}": value for name, value in result["timings"].items()}
        return {name: named[name] for name in self._wanted if name in named}


def _timing(phase: str, tokens: int, timed_tokens: int, seconds: float) -> dict[str, float]:
    timed = timed_tokens > 0 and seconds > 0
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / timed_tokens if timed else 0,
        f"{phase}_per_second": timed_tokens / seconds if timed else 0,
    }
