"""The tools of OpenAI's Responses API, as the functions that a model sees."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from headrace.frontend.job import NO_PARAMETERS
from headrace.server.fields import Items, Shape, ToolName
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.service import Service
from headrace.text import Tool
from headrace.text.templates.conversation import paragraphs

SEARCH = "tool_search"

# A custom tool takes free text, so the model sees a function of one string.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_HOSTED = re.compile(
    r"web_search\w*|file_search|code_interpreter|image_generation|mcp|clock|tool_search|video_read"
    r"|programmatic_tool_calling"
)


class Offered(Shape):
    type: str
    name: ToolName | None = None
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False
    defer_loading: bool = False
    execution: str = "server"
    format: dict[str, Any] = Field(default_factory=dict)
    tools: Items["Offered"] = Field(default_factory=list)


@dataclass(frozen=True)
class Declared:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    type: str = "function"


def is_hosted(kind: str) -> bool:
    """Whether OpenAI's servers run such a tool, so that no client waits for its calls."""
    return bool(_HOSTED.fullmatch(kind))


class Toolbox:
    """`tools` and `declared` go by the names that the model sees."""

    def __init__(self, offered: Sequence[Offered], service: Service) -> None:
        self.tools: list[Tool] = []
        self.declared: dict[str, Declared] = {}
        self._names: dict[tuple[str | None, str], str] = {}
        self._service = service
        # Without the client's own search, nothing would bring a deferred tool into the prompt.
        searches = any(tool.type == SEARCH and tool.execution == "client" for tool in offered)
        for namespace, tool in _flattened(offered):
            self._add(namespace, tool, searches and tool.defer_loading)

    def add_late(self, offered: Sequence[Offered]) -> list[str]:
        """Tools that an item in mid-conversation brings, and that are declared there."""
        names = (self._add(namespace, tool, True) for namespace, tool in _flattened(offered))
        return [name for name in names if name]

    def name_of(self, namespace: str | None, name: str) -> str:
        return self._names.get((namespace, name), name)

    def _add(self, namespace: str | None, tool: Offered, deferred: bool) -> str | None:
        searches = tool.type == SEARCH and tool.execution == "client"
        if is_hosted(tool.type) and tool.execution != "client":
            self._service.note_skipped("tool of type", tool.type)
            return None
        if not searches and tool.type not in ("function", "custom"):
            raise unsupported(f"a tool of type {tool.type[:40]!r}", "declare it as a function")
        if not (own := SEARCH if searches else tool.name):
            raise ApiError(400, f"a {tool.type} tool needs a name", param="tools")
        if (namespace, own) not in self._names:
            name = f"{namespace}.{own}" if namespace and own in self.declared else own
            self._names[namespace, own] = name
            self.declared[name] = Declared(own, namespace, tool.type)
            description, parameters = tool.description, tool.parameters
            if tool.type == "custom":
                syntax = tool.format.get("definition")
                rules = f"The input must follow this grammar:\n{syntax}" if syntax else ""
                description, parameters = paragraphs(description, rules), _FREE_TEXT
            self.tools.append(Tool(name, description, parameters, tool.strict, deferred))
        return self._names[namespace, own]


def _flattened(offered: Sequence[Offered]) -> Iterator[tuple[str | None, Offered]]:
    """Tools outside namespaces first, so that they keep their names."""
    yield from ((None, tool) for tool in offered if tool.type != "namespace")
    for group in offered:
        if group.type == "namespace":
            yield from ((group.name, tool) for tool in group.tools)
