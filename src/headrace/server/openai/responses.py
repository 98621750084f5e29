"""OpenAI's /v1/responses: reading the request."""

from itertools import takewhile
from typing import Any, Literal

from pydantic import Field

from headrace.frontend.history import without_oldest
from headrace.frontend.job import Job
from headrace.server.content import Images, newest_question, read_content, read_text, tool_reference
from headrace.server.fields import ChatFields, Format, Items, Shape
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.openai.response_items import Item, ResponseWriter
from headrace.server.openai.tools import SEARCH, Offered, Toolbox, is_hosted
from headrace.server.service import Service
from headrace.text import ToolChoice
from headrace.text.templates.conversation import paragraphs

_RESULT = ("_call_output", f"{SEARCH}_output")


class _Item(Shape):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Any = None
    summary: Any = None
    id: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = None
    input: Any = ""
    action: Any = None
    operation: Any = None
    output: Any = None
    tools: Any = None

    @property
    def speaker(self) -> str | None:
        return self.role or ("tool" if self.type.endswith(_RESULT) else "assistant")

    @property
    def offered(self) -> list[Offered]:
        brings = self.type in ("additional_tools", f"{SEARCH}_output") and self.tools
        return _Offer.model_validate({"tools": self.tools}).tools if brings else []


class _Offer(Shape):
    tools: Items[Offered]


class _ToolChoice(Shape):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "required"
    tools: Items[Offered] = Field(default_factory=list)


class _Text(Shape):
    format: Format | None = None


class Body(ChatFields):
    input: str | Items[_Item]
    instructions: str | None = None
    tools: Items[Offered] = Field(default_factory=list)
    tool_choice: ToolChoice | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    include: Items[str] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    previous_response_id: str = ""
    store: bool = True


def translate(body: Body, service: Service) -> tuple[Job, ResponseWriter]:
    if "message.output_text.logprobs" in body.include:
        raise unsupported("top_logprobs", "use /v1/chat/completions for logprobs")
    if body.n != 1:
        raise unsupported("n")
    earlier = _recall(body, service)
    items = [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    items = [*map(_Item.model_validate, earlier["output"]), *items]
    opening = takewhile(lambda item: item.speaker in ("system", "developer"), items)
    first = [tool for item in opening for tool in item.offered]
    toolbox = Toolbox(
        [*body.tools, *map(Offered.model_validate, earlier["first"]), *first], service
    )
    toolbox.add_late([*map(Offered.model_validate, earlier["late"])])
    messages = earlier["messages"] + _conversation(items, toolbox, Images(body, service), service)

    choice, wanted = body.tool_choice, None
    forced = isinstance(choice, _ToolChoice) and choice.type != "allowed_tools"
    if isinstance(choice, _ToolChoice):
        named = [tool.name or tool.type for tool in choice.tools if not is_hosted(tool.type)]
        wanted = frozenset([choice.name] if forced else named)
        choice = choice.mode
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    chat = body.chat(
        system + messages,
        tools=toolbox.tools,
        tool_choice=choice,
        callable_tools=wanted,
        parallel_calls=body.parallel_tool_calls and not forced,
    )
    caller = body._caller
    tools = {
        "first": earlier["first"] + [tool.model_dump() for tool in first],
        "late": earlier["late"] + [tool.model_dump() for item in items for tool in item.offered],
    }

    def keep(name: str, output: list[Item], dropped: int) -> bool:
        kept = {"messages": without_oldest(messages, dropped), "output": output, **tools}
        return service.conversations.put(caller, name, kept)

    echoed = _echoed(body)
    writer = ResponseWriter(service.name, toolbox.declared, echoed, keep if body.store else None)
    return body.job(chat, body.text.format), writer


def _recall(body: Body, service: Service) -> dict[str, list[Any]]:
    if not body.previous_response_id:
        return {"messages": [], "output": [], "first": [], "late": []}
    if earlier := service.conversations.get(body._caller, body.previous_response_id):
        return dict(earlier)
    raise ApiError(
        400,
        "previous_response_id is unknown, or no longer kept; send the whole conversation as input",
        "previous_response_not_found",
        "previous_response_id",
    )


def _echoed(body: Body) -> dict[str, Any]:
    """The settings that a response repeats."""
    sent = body.model_dump(
        include={"tools", "tool_choice", "previous_response_id"}, exclude_unset=True
    )
    repeated = {
        "instructions",
        "parallel_tool_calls",
        "temperature",
        "top_p",
        "metadata",
        "truncation",
    }
    sent |= body.model_dump(include=repeated)
    return {"tools": [], "tool_choice": "auto", "max_output_tokens": body.max_tokens, **sent}


def _conversation(
    items: list[_Item], toolbox: Toolbox, images: Images, service: Service
) -> list[dict[str, Any]]:
    """One assistant turn arrives as several items: reasoning, a message and calls."""
    messages: list[dict[str, Any]] = []
    newest = newest_question([item.speaker for item in items])

    def assistant() -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        late = [tool_reference(name) for name in toolbox.add_late(item.offered)]
        tool = item.type.removesuffix("_output").removesuffix("_call")
        match item.type:
            case "message" if item.role == "assistant":
                turn = assistant()
                turn["content"] = paragraphs(turn["content"], read_text(item.content))
            case "message" if item.role:
                content = read_content(item.content, images, index == newest)
                messages.append({"role": item.role, "content": content})
            case "message" | "item_reference":
                raise unsupported("item_reference", "send the item itself, and a message's role")
            case "reasoning":
                assistant()["reasoning_content"] = read_text(item.content or item.summary)
            case "additional_tools":
                if any(message["role"] not in ("system", "developer") for message in messages):
                    messages.append({"role": "system", "content": read_content(late, images)})
            case _ if is_hosted(tool) and not (tool == SEARCH and item.call_id):
                service.note_skipped("input item of type", item.type)
            case kind if kind.endswith("_call"):
                name = toolbox.name_of(item.namespace, item.name or tool)
                given = item.arguments or item.action or item.operation
                arguments = {"input": item.input} if kind == "custom_tool_call" else given
                call = {"id": item.call_id, "name": name, "arguments": arguments}
                assistant()["tool_calls"].append(call)
            case kind if kind.endswith(_RESULT):
                result, call_id = (
                    read_content([item.output, *late], images),
                    item.call_id or item.id,
                )
                messages.append({"role": "tool", "content": result, "tool_call_id": call_id})
            case "current_time_reminder":
                now = read_text((item.model_extra or {}).get("current_time"))
                messages.append({"role": "system", "content": f"The time is {now}."})
            case kind if index == len(items) - 1:  # an older one would be resent for ever
                raise unsupported(f"an input item of type {kind[:40]!r}")
            case _:
                service.note_skipped("input item of type", item.type)
    return messages
