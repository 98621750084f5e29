"""What OpenAI's chat and text completions have in common."""

import time
from typing import Any

from headrace.server.fields import Format, Generation, Shape
from headrace.server.http.errors import ApiError
from headrace.server.http.replies import Writer, dumps, new_id
from headrace.server.job import Usage

_DONE = "data: [DONE]\n\n"


class _StreamOptions(Shape):
    include_usage: bool = False


class CompletionFields(Generation):
    stream_options: _StreamOptions = _StreamOptions()
    response_format: Format = Format(type="text", schema=None)


class ChunkWriter(Writer):
    def __init__(self, body: CompletionFields, model: str, id_prefix: str, chunk: str) -> None:
        self._envelope = {"id": new_id(id_prefix), "created": int(time.time()), "model": model}
        self._sends_usage = body.stream_options.include_usage
        self._head = f'data: {dumps(self._envelope | {"object": chunk})[:-1]},"choices":['

    def chunk(self, choice: int, fields: str, reason: str = "null") -> str:
        return f'{self._head}{{"index":{choice},{fields},"finish_reason":{reason}}}]}}\n\n'

    def response(self, kind: str, choices: list[dict[str, Any]], usage: Usage) -> dict[str, Any]:
        return self._envelope | {"object": kind, "choices": choices, "usage": _usage(usage)}

    def end(self, usage: Usage) -> str:
        last = f'{self._head}],"usage":{dumps(_usage(usage))}}}\n\n' if self._sends_usage else ""
        return last + _DONE

    def fail(self, error: ApiError) -> str:
        return f"data: {dumps(error.for_openai())}\n\n{_DONE}"


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
