"""The one request type that every protocol translates to, and the events that answer it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from headrace.text import Content, OutputFormat, Part, Reasoning, Tool, ToolCall


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]  # in OpenAI's chat form
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    callable_tools: frozenset[str] | None = None  # None: all of them
    parallel_calls: bool = True
    thinking: bool | None = None  # None: as the model's template prefers
    thinking_budget: int | None = None
    effort: str | None = None
    continues: bool = False  # carry on from a final assistant message
    template_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    prompt: Chat | Sequence[str | list[int]]  # a conversation, or raw prompts
    sampling: Mapping[str, Any] = field(default_factory=dict)  # overrides the model's defaults
    max_tokens: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    stop_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    output: OutputFormat | None = None
    logprobs: int | None = None
    echo: bool = False
    use_cache: bool = True


@dataclass(frozen=True, slots=True)
class Scored:
    """A token of the answer, or of an echoed prompt, whose first token has no logprob."""

    token: bytes
    logprob: float | None
    top: tuple[tuple[bytes, float], ...]


EndReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Ended:
    reason: EndReason
    stop_string: str | None = None


# Each choice's events end with one `Ended`.
Event = Part | Scored | Ended


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass
class Answer:
    """One choice's events, collected for a client that does not stream."""

    reasoning: str
    content: str
    calls: list[tuple[str, str]]  # name and JSON arguments
    scores: list[Scored]
    end: Ended

    @classmethod
    def collect(cls, events: Iterable[Event]) -> "Answer":
        reasoning: list[str] = []
        content: list[str] = []
        answer = cls("", "", [], [], Ended("stop"))
        for event in events:
            match event:
                case Reasoning(text):
                    reasoning.append(text)
                case Content(text):
                    content.append(text)
                case ToolCall(name, arguments):
                    answer.calls.append((name, arguments))
                case Scored():
                    answer.scores.append(event)
                case Ended():
                    answer.end = event
        answer.reasoning, answer.content = "".join(reasoning), "".join(content)
        return answer
