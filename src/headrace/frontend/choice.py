"""Turning the engine's events for one sequence into reasoning, content and tool calls."""

from collections.abc import Iterator, Sequence

from headrace.engine.requests import Event as EngineEvent
from headrace.engine.requests import Finished, FinishReason, Progress, PromptScores, Request, Token
from headrace.frontend.events import Ended, Event, Scored, Usage
from headrace.text import Content, ReplyParser


class Echo:
    """A prompt that its choices repeat. The first one scores it for them all."""

    def __init__(self, text: str, token_ids: Sequence[int], scored: bool) -> None:
        self._text = text
        self._token_ids = token_ids if scored else ()
        self._scores = [Scored(token, None) for token in self._token_ids[:1]]

    @property
    def complete(self) -> bool:
        return len(self._scores) == len(self._token_ids)

    def add(self, scores: PromptScores) -> None:
        logprobs = scores.logprobs or ()
        tokens = self._token_ids[scores.start : scores.start + len(logprobs)]
        self._scores[scores.start :] = map(Scored, tokens, logprobs)

    def __iter__(self) -> Iterator[Event]:
        if self._text:
            yield Content(self._text)
        yield from self._scores


class Choice:
    def __init__(
        self, request: Request, parser: ReplyParser, usage: Usage, echo: Echo | None = None
    ) -> None:
        """Choices that share a prompt count it in the first one's `usage`."""
        self.request = request
        self.usage = usage
        self.echo = echo
        self.end: Ended | None = None
        self._parser = parser
        self._admitted = False

    def read(self, event: EngineEvent) -> Sequence[Event]:
        """Once `end` is set, nothing more is read and the request may be cancelled."""
        if self.end:
            return ()
        match event:
            case Token():
                return self._read_token(event)
            case Progress() if not self._admitted and self.usage.prompt_tokens:
                self._admitted, self.usage.cached_tokens = True, event.cached_tokens
            case Finished():
                return self._finish(event.reason, event.context_full)
        return ()

    def _read_token(self, token: Token) -> Sequence[Event]:
        self.usage.output_tokens += 1
        if token.id in self.request.stop_ids:
            return ()
        parser = self._parser
        was_thinking = parser.thinking
        events: list[Event] = [*parser.push(token.id)]
        if was_thinking or parser.thinking:
            self.usage.reasoning_tokens += 1
        elif token.logprobs:
            events.append(Scored(token.id, token.logprobs))
        return events + self._finish("stop") if parser.done else events

    def _finish(self, reason: FinishReason, context_full: bool = False) -> list[Event]:
        parser = self._parser
        parts = parser.finish(cut_short=reason != "stop")
        if reason == "stop" or parser.done:
            self.end = Ended("tool_calls" if parser.calls else "stop", parser.stop_string)
        else:
            self.end = Ended(reason, context_full=context_full)
        return [*parts, self.end]
