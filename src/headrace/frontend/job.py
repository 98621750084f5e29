"""The one request type that the library, the command line and every protocol translate to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.text import OutputFormat, Tool, ToolChoice

NO_LIMIT = -1
NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]  # in OpenAI's chat form
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    callable_tools: frozenset[str] | None = None  # None: all of them
    parallel_calls: bool = True
    thinking: bool | None = None  # None: as the model's template prefers
    thinking_budget: int | None = None
    effort: str | None = None
    continues: bool = False  # carry on from a final assistant message
    truncates: bool = False  # drop the oldest turns if the context is too short
    template_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    prompt: Chat | Sequence[str | Sequence[int]]  # a conversation, or raw prompts
    sampling: Mapping[str, Any] = field(default_factory=dict)  # overrides the model's defaults
    max_tokens: int | None = None  # None: the model's default, if it has one
    n: int = 1
    stop: Sequence[str] = ()
    stop_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    min_tokens: int = 0
    bad_words: Sequence[str] = ()
    dry_sequence_breakers: Sequence[str] | None = None
    output: OutputFormat | None = None
    logprobs: int | None = None
    echo: bool = False
    use_cache: bool = True
    cache_salt: str = ""  # only jobs with the same salt share cached prompts
