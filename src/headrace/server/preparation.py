"""From a job to the engine's requests: the prompt, the grammar and the parser for each choice."""

import math
from collections.abc import Iterator
from dataclasses import replace

from headrace.engine.requests import Request, SamplingParams
from headrace.errors import RequestError
from headrace.server.choice import Choice
from headrace.server.http.errors import too_long
from headrace.server.job import Chat, Job
from headrace.server.settings import MAX_CHOICES, MAX_TOOLS
from headrace.text import ChatPrompt, ReplyOptions, TextKit

# Text this many times longer than the context is refused without the cost of tokenizing it.
_MOST_CHARACTERS_PER_TOKEN = 64
_ALWAYS_COUNTED = 2**20


class Preparer:
    """Slow for long prompts, and safe to call from several threads."""

    def __init__(self, text: TextKit, context: int) -> None:
        self._text = text
        self._context = context

    def choices(self, job: Job) -> list[Choice]:
        prompts = 1 if isinstance(job.prompt, Chat) else len(job.prompt)
        if not 0 < prompts * job.n <= MAX_CHOICES:
            raise RequestError(f"ask for between 1 and {MAX_CHOICES} choices in one request")
        if isinstance(job.prompt, Chat):
            return list(self._chat_choices(job, job.prompt))
        return [choice for prompt in job.prompt for choice in self._raw_choices(job, prompt)]

    def chat_prompt(self, chat: Chat) -> ChatPrompt:
        if len(chat.tools) > MAX_TOOLS:
            raise RequestError(f"there are {len(chat.tools)} tools; send at most {MAX_TOOLS}")
        tools = chat.tools
        self.check_length(len(repr((chat.messages, tools))))
        return self._text.chat.prompt(
            chat.messages,
            tools,
            chat.thinking,
            effort=chat.effort,
            continues=chat.continues,
            options=chat.template_options,
        )

    def check_length(self, characters: int) -> None:
        if characters > max(_ALWAYS_COUNTED, _MOST_CHARACTERS_PER_TOKEN * self._context):
            raise too_long(f"over {characters // _MOST_CHARACTERS_PER_TOKEN}", self._context)

    def _raw_choices(self, job: Job, prompt: str | list[int]) -> Iterator[Choice]:
        tokenizer = self._text.tokenizer
        self.check_length(len(prompt))
        token_ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        requests = self._requests(job, token_ids)
        echo = None
        if job.echo:
            echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt, True)
        reply = self._text.reply(
            ChatPrompt(token_ids), ReplyOptions(output=job.output, stop=job.stop)
        )
        for request in requests:
            request = replace(request, constraint=reply.constraint())
            yield Choice(request, reply.parser(), tokenizer, echo=echo)

    def _chat_choices(self, job: Job, chat: Chat) -> Iterator[Choice]:
        prompt = self.chat_prompt(chat)
        requests = self._requests(job, prompt.token_ids)
        room = min(self._context - len(prompt.token_ids), job.max_tokens or self._context)
        # A constraint slows the engine, so leave out one that could not leave room for an answer.
        budget = chat.thinking_budget if (chat.thinking_budget or 0) < room - 1 else None
        choice = (chat.tools, chat.tool_choice, chat.callable_tools, chat.parallel_calls)
        reply = self._text.reply(prompt, ReplyOptions(*choice, job.output, budget, job.stop))
        for request in requests:
            bias = {**request.sampling.logit_bias, **dict.fromkeys(reply.banned, -math.inf)}
            request = replace(
                request,
                sampling=replace(request.sampling, logit_bias=bias),
                snapshots=prompt.snapshots,
                constraint=reply.constraint(),
            )
            yield Choice(request, reply.parser(), self._text.tokenizer)

    def _requests(self, job: Job, token_ids: list[int]) -> list[Request]:
        if len(token_ids) > self._context:
            raise too_long(str(len(token_ids)), self._context)
        sampling = SamplingParams(
            **{"temperature": 1.0, **self._text.generation.sampling, **job.sampling}
        )
        request = Request(
            token_ids,
            sampling,
            max_tokens=job.max_tokens,
            stop_ids=job.stop_ids | (frozenset() if job.ignore_eos else self._text.stop_ids),
            logprobs=job.logprobs,
            prompt_logprobs=job.logprobs if job.echo else None,
            reuse=job.use_cache,
        )
        if sampling.seed is None:
            return [request] * job.n
        seeds = range(sampling.seed, sampling.seed + job.n)
        return [replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds]
