"""From a job to the engine's requests: the prompt, the grammar and the parser for each choice."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from headrace.engine.requests import Constraint, Request, SamplingParams
from headrace.errors import RequestError
from headrace.server.choice import Choice
from headrace.server.http.errors import too_long
from headrace.server.job import Chat, Job
from headrace.server.settings import MAX_CHOICES, MAX_TOOLS
from headrace.text import ChatPrompt, TextKit
from headrace.text.formats.dialects import THINK_CLOSE, THINK_OPEN
from headrace.text.formats.reply import ReplyParser
from headrace.text.grammar.constraints import GrammarConstraint, ThinkingBudget
from headrace.text.grammar.grammars import Tool, calls_grammar, either, loosened, output_grammar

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
        tools = [] if chat.tool_choice == "none" else [_declaration(tool) for tool in chat.tools]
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
        matcher = self._text.grammars.compile(output_grammar(job.output)) if job.output else None
        for request in requests:
            constraint = GrammarConstraint(self._text.grammars, matcher) if matcher else None
            request = replace(request, constraint=constraint)
            yield Choice(request, ReplyParser(stop=job.stop), tokenizer, echo=echo)

    def _chat_choices(self, job: Job, chat: Chat) -> Iterator[Choice]:
        tokenizer, dialect = self._text.tokenizer, self._text.chat.dialect
        tools = _callable(chat)
        prompt = self.chat_prompt(chat)
        requests = self._requests(job, prompt.token_ids)
        new_constraint = self._constraints(job, chat, prompt, tools)
        tags = (THINK_OPEN, THINK_CLOSE, dialect.opener)
        shown = {tokenizer.controls[tag] for tag in tags if tag in tokenizer.controls}
        banned = {}
        if chat.tools and not tools and dialect.opener in tokenizer.controls:
            banned[tokenizer.controls[dialect.opener]] = -math.inf
        for request in requests:
            parser = ReplyParser(
                opens_thinking=prompt.opens_thinking,
                may_think=prompt.may_think,
                tools={tool.name: tool.parameters for tool in tools},
                dialect=dialect,
                stop=job.stop,
                single_call=not chat.parallel_calls,
            )
            bias = {**request.sampling.logit_bias, **banned}
            request = replace(
                request,
                sampling=replace(request.sampling, logit_bias=bias),
                snapshots=prompt.snapshots,
                constraint=self._budgeted(new_constraint(), chat, prompt, request),
            )
            yield Choice(
                request, parser, tokenizer, shown_specials=shown, starts_text=not chat.continues
            )

    def _requests(self, job: Job, token_ids: list[int]) -> list[Request]:
        if len(token_ids) > self._context:
            raise too_long(str(len(token_ids)), self._context)
        sampling = SamplingParams(**{"temperature": 1.0, **self._text.sampling, **job.sampling})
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

    def _constraints(
        self, job: Job, chat: Chat, prompt: ChatPrompt, tools: Sequence[Tool]
    ) -> Callable[[], Constraint | None]:
        """Compile the grammar once, for every choice."""
        dialect, single = self._text.chat.dialect, not chat.parallel_calls
        from_start = chat.tool_choice == "required" or job.output is not None
        restricted = any(tool.strict for tool in tools) or 0 < len(tools) < len(chat.tools)
        if not from_start and not restricted:
            return lambda: None

        def grammar(tools: Sequence[Tool]) -> str:
            options = (
                [calls_grammar(tools, dialect, single, opened=not from_start)] if tools else []
            )
            if job.output and chat.tool_choice != "required":
                options.append(output_grammar(job.output))
            return either(options)

        vocabulary, trigger = self._text.grammars, None if from_start else dialect.opener
        try:
            matcher = vocabulary.compile(grammar(tools))
        except RequestError:
            if all(tool.strict for tool in tools):
                raise
            matcher = vocabulary.compile(grammar([loosened(tool) for tool in tools]))
        return lambda: GrammarConstraint(
            vocabulary,
            matcher,
            opens_thinking=prompt.opens_thinking,
            may_think=prompt.may_think,
            trigger=trigger,
        )

    def _budgeted(
        self, inner: Constraint | None, chat: Chat, prompt: ChatPrompt, request: Request
    ) -> Constraint | None:
        room = min(self._context - len(request.prompt), request.max_tokens or self._context)
        thinks = prompt.opens_thinking or prompt.may_think
        # A constraint slows the engine, so leave out one that could not leave room for an answer.
        if chat.thinking_budget is None or chat.thinking_budget >= room - 1 or not thinks:
            return inner
        tokenizer = self._text.tokenizer
        return ThinkingBudget(tokenizer, chat.thinking_budget, prompt.opens_thinking, inner)


def _declaration(tool: Tool) -> dict[str, object]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _callable(chat: Chat) -> list[Tool]:
    wanted = chat.callable_tools
    if missing := (wanted or frozenset()) - {tool.name for tool in chat.tools}:
        raise RequestError(f"tool_choice names {min(missing)!r}, which is not among the tools")
    tools = [tool for tool in chat.tools if wanted is None or tool.name in wanted]
    if chat.tool_choice == "required" and not tools:
        raise RequestError("tool_choice demands a call, but there is no function tool to call")
    return [] if chat.tool_choice == "none" else tools
