"""OpenAI's /v1/completions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, StrictInt, StrictStr

from headrace.frontend.events import Answer, Ended, Event, Scored, Usage
from headrace.frontend.job import Job
from headrace.server.fields import Items
from headrace.server.http.errors import unsupported
from headrace.server.http.replies import dumps, quote
from headrace.server.llamacpp.fim import infilling
from headrace.server.logprobs import finite
from headrace.server.openai.chunks import ChunkWriter, CompletionFields
from headrace.server.service import Service
from headrace.server.settings import MAX_TOP_LOGPROBS
from headrace.text import Content

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class Body(CompletionFields):
    prompt: StrictStr | Items[StrictInt] | Items[StrictStr] | Items[Items[StrictInt]]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: Literal[True] = True


def translate(body: Body, service: Service) -> tuple[Job, "CompletionWriter"]:
    prompt = body.prompt
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    if body.max_tokens is None:
        body.max_tokens = service.processor.max_tokens or _DEFAULT_MAX_TOKENS
    body.logprobs = body.n_probs or body.logprobs
    job = body.job(prompt if several else [prompt], echo=body.echo, logprobs=body.logprobs)
    if body.suffix:
        if not isinstance(prompt, str) or body.echo:
            raise unsupported("suffix", "it needs one prompt of text, and no echo")
        job = infilling(job, service.processor, prompt, body.suffix)
    return job, CompletionWriter(body, service)


class CompletionWriter(ChunkWriter):
    def __init__(self, body: Body, service: Service) -> None:
        super().__init__(body, service, "cmpl-", "text_completion")
        self._scores = body.logprobs is not None
        self._offsets: Counter[int] = Counter()

    def whole(self, answers: Sequence[Answer], usage: Usage) -> dict[str, Any]:
        choices = (
            {
                "index": index,
                "text": answer.content,
                "logprobs": self._logprobs(index, answer.scores) if self._scores else None,
                "finish_reason": answer.end.reason,
            }
            for index, answer in enumerate(answers)
        )
        return self.response("text_completion", choices, usage)

    def begin(self, usage: Usage) -> str:
        return ""

    def write(self, choice: int, event: Event) -> str:
        match event:
            case Content():
                return self.chunk(choice, f'"text":{quote(event.text)},"logprobs":null')
            case Scored():
                token, top = event.token, self._top(event)
                logprobs = (
                    f'{{"tokens":[{quote(_spelt(self.bytes_of(token)))}],'
                    f'"token_logprobs":[{"null" if top is None else finite(event.logprob)}],'
                    f'"top_logprobs":[{dumps(top)}],'
                    f'"text_offset":[{self._advance(choice, token)}]}}'
                )
                return self.chunk(choice, f'"text":"","logprobs":{logprobs}')
            case Ended():
                return self.chunk(choice, '"text":"","logprobs":null', quote(event.reason))
        return ""

    def _logprobs(self, choice: int, scores: Sequence[Scored]) -> dict[str, Iterator[Any]]:
        return {
            "tokens": (_spelt(self.bytes_of(score.token)) for score in scores),
            "token_logprobs": (finite(score.logprob) for score in scores),
            "top_logprobs": map(self._top, scores),
            "text_offset": (self._advance(choice, score.token) for score in scores),
        }

    def _advance(self, choice: int, token: int) -> int:
        offset = self._offsets[choice]
        self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in self.bytes_of(token))
        return offset

    def _top(self, score: Scored) -> dict[str, float | None] | None:
        if not (pairs := list(score.pairs)):
            return None
        own_last = *pairs[1:], pairs[0]
        return {_spelt(self.bytes_of(token)): finite(value) for token, value in own_last}


def _spelt(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
