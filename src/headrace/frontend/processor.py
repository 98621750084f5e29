"""From a job to the engine's requests: the prompt, the grammar and the parser for each choice."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from headrace.engine.requests import Request, SamplingParams
from headrace.errors import PromptTooLongError, RequestError
from headrace.frontend import history
from headrace.frontend.choice import Choice, Echo
from headrace.frontend.events import Usage
from headrace.frontend.images import ImageReader
from headrace.frontend.job import NO_LIMIT, Chat, Job
from headrace.frontend.sampling import sampling_for
from headrace.frontend.words import Words
from headrace.text import ChatPrompt, ReplyOptions, TextKit
from headrace.vision.images import Image

MAX_CHOICES = 128  # `n`, times the number of prompts
MAX_TOOLS = 2048

# Text this many times longer than the context is refused without the cost of rendering it.
_MOST_CHARACTERS_PER_TOKEN = 64
_ALWAYS_COUNTED = 2**20
_MARKUP_TOKENS = 4  # about what a template adds to a message


class Processor:
    """Slow for long prompts, and safe to call from several threads."""

    def __init__(
        self,
        text: TextKit,
        context: int,
        *,
        greedy: bool = True,
        defaults: Mapping[str, Any] | None = None,
        thinking: bool | None = None,
        images: ImageReader | None = None,
    ) -> None:
        """`defaults`, which are sampling settings and `max_tokens`, and `thinking` take the place
        of the model's own. `greedy` is for when nothing asks for sampling."""
        generation = text.generation
        self.text = text
        self.context = context
        self.thinking = thinking
        self.images = images or ImageReader()
        self.most_characters = max(_ALWAYS_COUNTED, _MOST_CHARACTERS_PER_TOKEN * context)
        self._greedy = greedy
        self._words = Words(text)
        self._sampling = {**generation.sampling, **(defaults or {})}
        self.max_tokens: int | None = self._sampling.pop("max_tokens", generation.max_tokens)

    def choices(self, job: Job, most_tokens: float = math.inf) -> list[Choice]:
        """`most_tokens` bounds the sum of several prompts."""
        prompts = 1 if isinstance(job.prompt, Chat) else len(job.prompt)
        if not 0 < prompts * job.n <= MAX_CHOICES:
            raise RequestError(f"ask for between 1 and {MAX_CHOICES} choices in one request")
        wanted = self.max_tokens if job.max_tokens is None else job.max_tokens
        unlimited = isinstance(wanted, Integral) and wanted == NO_LIMIT
        job = replace(job, max_tokens=None if unlimited else wanted)
        if isinstance(job.prompt, Chat):
            return list(self._chat_choices(job, job.prompt))
        choices: list[Choice] = []
        for prompt in job.prompt:
            choices += self._raw_choices(job, prompt)
            if sum(choice.usage.prompt_tokens for choice in choices) > most_tokens:
                raise RequestError(f"the prompts have over {most_tokens} tokens in all; send fewer")
        return choices

    def sampling(self, given: Mapping[str, Any]) -> SamplingParams:
        return sampling_for(given, self._sampling, self._greedy)

    def chat_prompt(self, chat: Chat, limit: int | None = None) -> ChatPrompt:
        """Of at most `limit` tokens, or the context."""
        if len(chat.tools) > MAX_TOOLS:
            raise RequestError(f"there are {len(chat.tools)} tools; send at most {MAX_TOOLS}")
        tools = [[tool.description, tool.parameters] for tool in chat.tools if not tool.deferred]
        self.check_length(sum(map(len, _strings([chat.messages, tools, chat.template_options]))))
        return self.text.chat.prompt(
            chat.messages,
            chat.tools,
            self.thinking if chat.thinking is None else chat.thinking,
            effort=chat.effort,
            continues=chat.continues,
            options=chat.template_options,
            limit=limit or self.context,
        )

    def encode(self, text: str, add_special: bool = True, limit: int | None = None) -> list[int]:
        self.check_length(len(text))
        return self.text.tokenizer.encode(text, add_special, limit=limit or self.context)

    def decode(self, token_ids: Sequence[int], vocabulary_size: int) -> str:
        """With control tokens spelt out. A model may have more ids than its tokenizer."""
        size = max(self.text.tokenizer.size, vocabulary_size)
        if not all(isinstance(token, Integral) and 0 <= int(token) < size for token in token_ids):
            raise RequestError(f"Token ids are whole numbers from 0 to {size - 1}.")
        return self.text.tokenizer.decode(list(map(int, token_ids)), keep_special=True)

    def check_length(self, characters: int) -> None:
        if characters > self.most_characters:
            least = characters // _MOST_CHARACTERS_PER_TOKEN
            raise PromptTooLongError(f"over {least}", self.context)

    def _raw_choices(self, job: Job, prompt: str | Sequence[int]) -> Iterator[Choice]:
        token_ids = self.encode(prompt) if isinstance(prompt, str) else list(prompt)
        if len(token_ids) > self.context:
            raise PromptTooLongError(str(len(token_ids)), self.context)
        if not token_ids:
            raise RequestError("The prompt is empty; give at least one token.")
        echo = None
        if job.echo:
            text = prompt if isinstance(prompt, str) else self.text.tokenizer.decode(prompt, True)
            echo = Echo(text, token_ids, scored=job.logprobs is not None)
        options = ReplyOptions(output=job.output, stop=job.stop)
        return self._choices(job, ChatPrompt(token_ids), options, echo=echo)

    def _chat_choices(self, job: Job, chat: Chat) -> Iterator[Choice]:
        chat = replace(chat, messages=self.images.read_all(chat.messages))
        prompt, dropped = self._fit(job, chat) if chat.truncates else (self.chat_prompt(chat), 0)
        room = min(self.context - len(prompt.token_ids), job.max_tokens or self.context)
        # A budget slows the engine, so leave out one that could not leave room for an answer.
        bites = chat.thinking_budget is not None and chat.thinking_budget < room - 1
        options = ReplyOptions(
            tools=chat.tools,
            tool_choice=chat.tool_choice,
            callable_tools=chat.callable_tools,
            parallel_calls=chat.parallel_calls,
            output=job.output,
            thinking_budget=chat.thinking_budget if bites else None,
            stop=job.stop,
        )
        return self._choices(job, prompt, options, dropped)

    def _choices(
        self,
        job: Job,
        prompt: ChatPrompt,
        options: ReplyOptions,
        dropped: int = 0,
        echo: Echo | None = None,
    ) -> Iterator[Choice]:
        text, sampling = self.text, self.sampling(job.sampling)
        reply = text.reply(prompt, options)
        suppressed = dict.fromkeys(text.generation.suppress_tokens, -math.inf)
        banned = dict.fromkeys(reply.banned, -math.inf)
        sampling = replace(sampling, logit_bias={**suppressed, **sampling.logit_bias, **banned})
        stop_ids = job.stop_ids | (frozenset() if job.ignore_eos else text.stop_ids)
        if job.min_tokens and job.stop:
            raise RequestError(
                "min_tokens holds back stop tokens only; leave out the stop strings."
            )
        bad_words = [*self._words.bad_words(job.bad_words), *text.generation.bad_words]
        breakers = job.dry_sequence_breakers if sampling.dry_multiplier else ()
        dry_breakers = self._words.dry_breakers(breakers)
        for index in range(job.n):
            seed = sampling.seed
            request = Request(
                prompt.token_ids,
                sampling if seed is None else replace(sampling, seed=seed + index),
                max_tokens=job.max_tokens,
                stop_ids=stop_ids,
                constraint=reply.constraint(),
                min_tokens=job.min_tokens or text.generation.min_tokens,
                bad_words=bad_words,
                dry_breakers=dry_breakers,
                logprobs=job.logprobs,
                prompt_logprobs=job.logprobs if echo and not index else None,
                snapshots=prompt.snapshots,
                reuse=job.use_cache,
                cache_salt=job.cache_salt,
                images=prompt.images,
            )
            usage = Usage() if index else Usage(len(prompt.token_ids), dropped_messages=dropped)
            yield Choice(request, reply.parser(), usage, echo)

    def _fit(self, job: Job, chat: Chat) -> tuple[ChatPrompt, int]:
        """The prompt that leaves room for a reply, and how many messages were dropped for it."""
        step = self.context // 4
        limit = self.context - min(job.max_tokens or step, step)

        def shortened(count: int) -> Chat:
            return replace(chat, messages=history.without_oldest(chat.messages, count))

        def fitting(count: int) -> ChatPrompt | None:
            try:
                return self.chat_prompt(shortened(count), limit)
            except PromptTooLongError:
                return None

        if whole := fitting(0):
            return whole, 0
        counts = history.cuts(chat.messages, self._tokens_of, step)
        count = counts[bisect_left(counts[:-1], True, key=lambda count: bool(fitting(count)))]
        return self.chat_prompt(shortened(count)), count

    def _tokens_of(self, message: Mapping[str, Any]) -> int:
        parts = content if isinstance(content := message.get("content"), list) else ()
        others = _MARKUP_TOKENS + sum(part.tokens for part in parts if isinstance(part, Image))
        try:
            return len(self.encode(" ".join(_strings(message.values())))) + others
        except PromptTooLongError:
            return self.context


def _strings(values: Any) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping):
            yield from _strings(value)
            yield from _strings(value.values())
        elif isinstance(value, list | tuple):
            yield from _strings(value)
