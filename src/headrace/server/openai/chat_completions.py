"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from headrace.frontend.events import Answer, Ended, Event, Scored, Usage
from headrace.frontend.job import NO_PARAMETERS, Chat, Job
from headrace.server.content import Images, MessageContent, newest_question, read_content, read_text
from headrace.server.fields import ChatFields, Items, Shape, ToolName, aliased
from headrace.server.http.bodies import Json
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.http.replies import dumps, quote
from headrace.server.logprobs import scored_entry, scored_json
from headrace.server.openai.chunks import ChunkWriter, CompletionFields
from headrace.server.openai.tools import is_hosted
from headrace.server.service import Service
from headrace.server.settings import MAX_TOP_LOGPROBS
from headrace.server.writer import new_id
from headrace.text import Content, Reasoning, Tool, ToolCall, ToolChoice


class _Named(Shape):
    name: str
    arguments: str | dict[str, Any] = ""
    input: str | None = None  # of a custom tool


class _Call(Shape):
    """A call in the history, or a reference to a tool."""

    id: str = ""
    function: _Named = aliased("function", "custom", default=...)


class _Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: MessageContent = ""
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_Call] = Field(default_factory=list)
    function_call: _Named | None = None
    tool_call_id: str | None = None


class _Function(Shape):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False


class _Tool(Shape):
    type: str = "function"
    function: _Function | None = None


class _AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: Items[_Call]


class _Allowed(Shape):
    allowed_tools: _AllowedTools


class Body(ChatFields, CompletionFields):
    messages: Items[_Message]
    system: MessageContent = ""
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: ToolChoice | _Call | _Allowed = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


def translate(body: Body, service: Service) -> tuple[Job, "ChatWriter"]:
    body.top_logprobs = body.top_logprobs or body.n_probs
    logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
    return body.job(read_chat(body, service), logprobs=logprobs), ChatWriter(body, service)


def read_chat(body: Body, service: Service) -> Chat:
    tools = []
    for tool in body.tools:
        if function := tool.function:
            tools.append(
                Tool(function.name, function.description, function.parameters, function.strict)
            )
        elif tool.type == "function":
            raise ApiError(400, "a function tool needs a 'function' object", param="tools")
        elif is_hosted(tool.type):
            service.note_skipped("tool of type", tool.type)
        else:
            raise unsupported(f"a tool of type {tool.type[:40]!r}", "declare it as a function")
    choice, names = _mode_and_tools(body.tool_choice)
    newest = newest_question([message.role for message in body.messages])
    images = Images(body, service)
    messages = [_message(one, images, index == newest) for index, one in enumerate(body.messages)]
    if messages and body.system:
        messages.insert(0, {"role": "system", "content": read_text(body.system)})
    return body.chat(
        messages,
        tools=tools,
        tool_choice=choice,
        callable_tools=None if names is None else frozenset(one.function.name for one in names),
        parallel_calls=body.parallel_tool_calls and not isinstance(body.tool_choice, _Call),
    )


def prompt_ids(body: Json, service: Service) -> list[int]:
    """The prompt that this request would get, even if it is longer than the context."""
    chat = read_chat(Body.model_validate(body), service)
    return service.processor.chat_prompt(chat, service.most_tokens).token_ids


def _mode_and_tools(choice: ToolChoice | _Call | _Allowed) -> tuple[ToolChoice, list[_Call] | None]:
    if isinstance(choice, _Call):
        return "required", [choice]
    if isinstance(choice, _Allowed):
        return choice.allowed_tools.mode, choice.allowed_tools.tools
    return choice, None


def _message(message: _Message, images: Images, newest: bool) -> dict[str, Any]:
    calls = [(call.id, call.function) for call in message.tool_calls]
    if message.function_call and not calls:
        calls = [("", message.function_call)]
    return {
        "role": message.role,
        "content": read_content(message.content or message.refusal, images, newest),
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [
            {
                "id": call_id,
                "name": call.name,
                "arguments": call.arguments if call.input is None else {"input": call.input},
            }
            for call_id, call in calls
        ],
        "tool_call_id": message.tool_call_id,
    }


class ChatWriter(ChunkWriter):
    def __init__(self, body: Body, service: Service) -> None:
        super().__init__(body, service, "chatcmpl-", "chat.completion.chunk")
        self._n = body.n
        self._scores = body.logprobs or body.top_logprobs > 0
        self._calls: Counter[int] = Counter()

    def whole(self, answers: Sequence[Answer], usage: Usage) -> dict[str, Any]:
        choices = (self._choice(index, answer) for index, answer in enumerate(answers))
        return self.response("chat.completion", choices, usage)

    def begin(self, usage: Usage) -> str:
        opening = '"delta":{"role":"assistant","content":""}'
        return "".join(self.chunk(choice, opening) for choice in range(self._n))

    def write(self, choice: int, event: Event) -> str:
        match event:
            case Content():
                return self.chunk(choice, f'"delta":{{"content":{quote(event.text)}}}')
            case Reasoning():
                return self.chunk(choice, f'"delta":{{"reasoning_content":{quote(event.text)}}}')
            case ToolCall():
                delta = {"tool_calls": [{"index": self._calls[choice], **_call(event)}]}
                self._calls[choice] += 1
                return self.chunk(choice, f'"delta":{dumps(delta)}')
            case Scored():
                logprobs = f'{{"content":[{scored_json(event, self.bytes_of)}],"refusal":null}}'
                return self.chunk(choice, f'"delta":{{}},"logprobs":{logprobs}')
            case Ended():
                return self.chunk(choice, '"delta":{}', quote(event.reason))

    def _choice(self, index: int, answer: Answer) -> dict[str, Any]:
        content = answer.content or (None if answer.calls else "")
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if reasoning := answer.reasoning:
            message["reasoning_content"] = reasoning
        if answer.calls:
            message["tool_calls"] = list(map(_call, answer.calls))
        scores = (scored_entry(score, self.bytes_of) for score in answer.scores)
        logprobs = {"content": scores, "refusal": None}
        return {
            "index": index,
            "message": message,
            "logprobs": logprobs if self._scores else None,
            "finish_reason": answer.end.reason,
        }


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}
