"""Turning the engine's tokens for one sequence into the server's events."""

from collections.abc import Sequence

from headrace.engine.requests import Logprobs, PromptScores, Request, Token
from headrace.server.job import Ended, Event, Scored, Usage
from headrace.text import Content, ReplyParser, Tokenizer

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Choice:
    def __init__(
        self,
        request: Request,
        parser: ReplyParser,
        tokenizer: Tokenizer,
        *,
        echo: str | None = None,
    ) -> None:
        self.request = request
        self.ended = False
        self._parser = parser
        self._tokenizer = tokenizer
        self._echo = echo

    def begin(self) -> list[Event]:
        events: list[Event] = [Content(self._echo)] if self._echo else []
        if self.request.prompt_logprobs is not None:
            events.append(Scored(self._tokenizer.token_bytes(self.request.prompt[0]), None, ()))
        return events

    def read_prompt(self, scores: PromptScores) -> list[Event]:
        tokens = self.request.prompt[scores.start :]
        return [self._score(*pair) for pair in zip(tokens, scores.logprobs or (), strict=False)]

    def read(self, token: Token, usage: Usage) -> Sequence[Event]:
        usage.output_tokens += 1
        if token.id in self.request.stop_ids:
            return ()
        parser = self._parser
        was_thinking = parser.thinking
        events: Sequence[Event] = parser.push(token.id)
        if was_thinking or parser.thinking:
            usage.reasoning_tokens += 1
        elif token.logprobs is not None:
            events = [*events, self._score(token.id, token.logprobs)]
        return [*events, *self.end(cut_short=False)] if parser.done else events

    def end(self, cut_short: bool) -> list[Event]:
        self.ended = True
        parser = self._parser
        parts = parser.finish(cut_short)
        if cut_short and not parser.done:
            return [*parts, Ended("length")]
        return [*parts, Ended("tool_calls" if parser.calls else "stop", parser.stop_string)]

    def _score(self, token: int, logprobs: Logprobs) -> Scored:
        spell = self._tokenizer.token_bytes
        top = tuple((spell(other), max(value, _LEAST_LOGPROB)) for other, value in logprobs.top)
        return Scored(spell(token), max(logprobs.logprob, _LEAST_LOGPROB), top)
