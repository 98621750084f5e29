"""OpenAI's /v1/responses: reading the request. Nothing is stored between requests."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from headrace.server.fields import (
    NO_PARAMETERS,
    Effort,
    Format,
    Generation,
    Shape,
    TextPart,
    ToolName,
    joined_text,
    thinking_for,
)
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.job import Chat, Job
from headrace.server.openai.response_items import Declared, ResponseWriter
from headrace.server.service import Service
from headrace.text import Tool
from headrace.text.templates.conversation import paragraphs

# A custom tool takes free text, so the model sees a function of one string.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_STATEFUL = ("previous_response_id", "conversation", "prompt")


class _Tool(Shape):
    type: str
    name: ToolName | None = None
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False
    format: dict[str, Any] = Field(default_factory=dict)
    tools: list["_Tool"] = Field(default_factory=list)


class _Item(Shape):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[TextPart] = ""
    summary: list[TextPart] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | list[TextPart] = ""
    tools: list[_Tool] = Field(default_factory=list)


class _ToolChoice(Shape):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "required"
    tools: list[_Tool] = Field(default_factory=list)


class _Text(Shape):
    format: Format | None = None


class _Reasoning(Shape):
    effort: Effort | None = None


class Body(Generation):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    top_logprobs: int = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


def translate(body: Body, service: Service) -> tuple[Job, ResponseWriter]:
    for name in _STATEFUL:
        if (body.model_extra or {}).get(name):
            raise unsupported(name, "nothing is stored, so send the whole conversation as input")
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        raise unsupported("top_logprobs", "use /v1/chat/completions for logprobs")
    if body.n != 1:
        raise unsupported("n")
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    offered = [*body.tools, *(tool for item in items for tool in item.tools)]
    tools, declared = _tools(offered, service)
    names = {(one.namespace, one.name): name for name, one in declared.items()}
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    choice, wanted = body.tool_choice, None
    forced = isinstance(choice, _ToolChoice) and choice.type != "allowed_tools"
    if isinstance(choice, _ToolChoice):
        chosen = [choice.name] if forced else [tool.name or "" for tool in choice.tools]
        choice, wanted = choice.mode, frozenset(chosen)
    thinking, effort = thinking_for(body.reasoning.effort)
    chat = Chat(
        messages + _conversation(items, names, service),
        tools,
        tool_choice=choice,
        callable_tools=wanted,
        parallel_calls=body.parallel_tool_calls and not forced,
        thinking=thinking,
        effort=effort,
        template_options=body.chat_template_kwargs,
    )
    job = body.job(chat, body.text.format.output() if body.text.format else None)
    return job, ResponseWriter(service.name, declared, _echoed(body))


def _echoed(body: Body) -> dict[str, Any]:
    """The settings that a response repeats."""
    sent = body.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
    repeated = {"instructions", "parallel_tool_calls", "temperature", "top_p", "metadata"}
    sent |= body.model_dump(include=repeated)
    return {"tools": [], "tool_choice": "auto", "max_output_tokens": body.max_tokens, **sent}


def _tools(offered: list[_Tool], service: Service) -> tuple[list[Tool], dict[str, Declared]]:
    tools, declared = [], dict[str, Declared]()
    for namespace, tool in _flattened(offered):
        if tool.type not in ("function", "custom"):
            service.note_skipped("tool of type", tool.type)
            continue
        if tool.name is None:
            raise ApiError(400, f"a {tool.type} tool needs a name", param="tools")
        name = f"{namespace}.{tool.name}" if namespace and tool.name in declared else tool.name
        declared[name] = Declared(tool.name, namespace, custom=tool.type == "custom")
        if tool.type == "custom":
            syntax = tool.format.get("definition")
            rules = f"The input must follow this grammar:\n{syntax}" if syntax else ""
            tools.append(Tool(name, paragraphs(tool.description, rules), _FREE_TEXT))
        else:
            tools.append(Tool(name, tool.description, tool.parameters, tool.strict))
    return tools, declared


def _flattened(offered: list[_Tool]) -> Iterator[tuple[str | None, _Tool]]:
    """Tools outside namespaces first, so that they keep their names."""
    yield from ((None, tool) for tool in offered if tool.type != "namespace")
    for group in offered:
        if group.type == "namespace":
            yield from ((group.name, tool) for tool in group.tools)


def _conversation(
    items: list[_Item], names: dict[tuple[str | None, str], str], service: Service
) -> list[dict[str, Any]]:
    """One assistant turn arrives as several items: reasoning, a message and calls."""
    messages: list[dict[str, Any]] = []

    def assistant() -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        match item.type:
            case "message" if item.role == "assistant":
                turn = assistant()
                turn["content"] = paragraphs(turn["content"], joined_text(item.content))
            case "message":
                messages.append({"role": item.role, "content": joined_text(item.content)})
            case "reasoning":
                assistant()["reasoning_content"] = joined_text(item.content or item.summary)
            case "function_call" | "custom_tool_call":
                name = names.get((item.namespace, item.name), item.name)
                given = item.arguments if item.type == "function_call" else {"input": item.input}
                call = {"id": item.call_id, "name": name, "arguments": given}
                assistant()["tool_calls"].append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = joined_text(item.output, from_tool=True)
                messages.append({"role": "tool", "content": result, "tool_call_id": item.call_id})
            case "item_reference":
                raise unsupported("item_reference", "nothing is stored, so send the item itself")
            case _ if not item.tools:
                service.note_skipped("input item of type", item.type)
    return messages
