"""What a request asks of a reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from headrace.errors import RequestError
from headrace.text.tools import Tool, ToolChoice


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json_schema", "regex", "grammar", "choice"]
    source: Any  # a schema, a regular expression, a Lark or GBNF grammar, or a list of strings
    strict: bool = True  # if not, what cannot be enforced of a schema is left out


@dataclass(frozen=True)
class ReplyOptions:
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    callable_tools: frozenset[str] | None = None  # None: all of them
    parallel_calls: bool = True
    output: OutputFormat | None = None
    thinking_budget: int | None = None
    stop: Sequence[str] = ()

    @property
    def callable(self) -> list[Tool]:
        wanted = self.callable_tools
        if missing := (wanted or frozenset()) - {tool.name for tool in self.tools}:
            raise RequestError(f"tool_choice names {min(missing)!r}, which is not among the tools")
        tools = [tool for tool in self.tools if wanted is None or tool.name in wanted]
        if self.tool_choice == "required" and not tools:
            raise RequestError("tool_choice demands a call, but there is no function tool to call")
        return [] if self.tool_choice == "none" else tools
