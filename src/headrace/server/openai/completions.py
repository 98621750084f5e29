"""OpenAI's /v1/completions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import Field, StrictInt, StrictStr

from headrace.server.http.replies import dumps, quote
from headrace.server.job import Answer, Ended, Event, Job, Scored, Usage
from headrace.server.openai.chunks import ChunkWriter, CompletionFields
from headrace.server.service import Service
from headrace.server.settings import MAX_TOP_LOGPROBS
from headrace.text import Content

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class Body(CompletionFields):
    prompt: StrictStr | list[StrictInt] | list[StrictStr] | list[list[StrictInt]]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)


def translate(body: Body, service: Service) -> tuple[Job, "CompletionWriter"]:
    prompt = body.prompt
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    if body.max_tokens is None:
        body.max_tokens = _DEFAULT_MAX_TOKENS
    job = body.job(
        prompt if several else [prompt],
        body.response_format.output(),
        echo=body.echo,
        logprobs=body.logprobs,
    )
    return job, CompletionWriter(body, service.name)


class CompletionWriter(ChunkWriter):
    def __init__(self, body: Body, model: str) -> None:
        super().__init__(body, model, "cmpl-", "text_completion")
        self._scores = body.logprobs is not None
        self._offsets: Counter[int] = Counter()

    def whole(self, answers: Sequence[Answer], usage: Usage) -> dict[str, Any]:
        choices = [
            {
                "index": index,
                "text": answer.content,
                "logprobs": self._logprobs(index, answer.scores) if self._scores else None,
                "finish_reason": answer.end.reason,
            }
            for index, answer in enumerate(answers)
        ]
        return self.response("text_completion", choices, usage)

    def begin(self, usage: Usage) -> str:
        return ""

    def write(self, choice: int, event: Event) -> str:
        match event:
            case Content():
                return self.chunk(choice, f'"text":{quote(event.text)},"logprobs":null')
            case Scored():
                logprobs = dumps(self._logprobs(choice, [event]))
                return self.chunk(choice, f'"text":"","logprobs":{logprobs}')
            case Ended():
                return self.chunk(choice, '"text":"","logprobs":null', quote(event.reason))
        return ""

    def _logprobs(self, choice: int, scores: Sequence[Scored]) -> dict[str, list[Any]]:
        offsets = []
        for score in scores:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in score.token)
        return {
            "tokens": [_spell(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [_top(score) for score in scores],
            "text_offset": offsets,
        }


def _top(score: Scored) -> dict[str, float] | None:
    if score.logprob is None:
        return None
    return {_spell(token): value for token, value in (*score.top, (score.token, score.logprob))}


def _spell(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
