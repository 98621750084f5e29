"""What a request asks of a reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from headrace.text.tools import Tool


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json_schema", "regex", "grammar", "choice"]
    source: Any  # a schema, a regular expression, a Lark or GBNF grammar, or a list of strings
    strict: bool = True  # if not, what cannot be enforced of a schema is left out


@dataclass(frozen=True)
class ReplyOptions:
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    callable_tools: frozenset[str] | None = None  # None: all of them
    parallel_calls: bool = True
    output: OutputFormat | None = None
    thinking_budget: int | None = None
    stop: Sequence[str] = ()
