"""What OpenAI's chat and text completions have in common."""

import time
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from headrace.frontend.events import Usage
from headrace.server.fields import Generation, Shape
from headrace.server.http.errors import ApiError
from headrace.server.http.replies import dumps
from headrace.server.service import Service
from headrace.server.settings import MAX_TOP_LOGPROBS
from headrace.server.writer import Writer, data_event, dropped, new_id

_DONE = "data: [DONE]\n\n"


class _StreamOptions(Shape):
    include_usage: bool = False


class CompletionFields(Generation):
    stream_options: _StreamOptions = _StreamOptions()
    n_probs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)  # as llama.cpp asks for logprobs


class ChunkWriter(Writer):
    def __init__(
        self, body: CompletionFields, service: Service, id_prefix: str, chunk: str
    ) -> None:
        self.bytes_of = service.token_bytes
        self._envelope = {
            "id": new_id(id_prefix),
            "created": int(time.time()),
            "model": service.name,
        }
        self._sends_usage = body.stream_options.include_usage
        self._head = f'data: {dumps(self._envelope | {"object": chunk})[:-1]},"choices":['

    def chunk(self, choice: int, fields: str, reason: str = "null") -> str:
        return f'{self._head}{{"index":{choice},{fields},"finish_reason":{reason}}}]}}\n\n'

    def response(
        self, kind: str, choices: Iterator[dict[str, Any]], usage: Usage
    ) -> dict[str, Any]:
        return self._envelope | {"object": kind, "choices": choices, "usage": _usage(usage)}

    def end(self, usage: Usage) -> str:
        last = f'{self._head}],"usage":{dumps(_usage(usage))}}}\n\n' if self._sends_usage else ""
        return last + _DONE

    def fail(self, error: ApiError) -> str:
        return data_event(error.for_openai()) + _DONE


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        **dropped(usage),
    }
