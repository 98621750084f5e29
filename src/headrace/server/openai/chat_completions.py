"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from headrace.server.fields import (
    NO_PARAMETERS,
    Effort,
    Shape,
    TextPart,
    ToolName,
    joined_text,
    thinking_for,
)
from headrace.server.http.errors import ApiError
from headrace.server.http.replies import dumps, new_id, quote
from headrace.server.job import Answer, Chat, Ended, Event, Job, Scored, Usage
from headrace.server.openai.chunks import ChunkWriter, CompletionFields
from headrace.server.service import Service
from headrace.server.settings import MAX_TOP_LOGPROBS
from headrace.text import Content, Reasoning, Tool, ToolCall

_Mode = Literal["auto", "none", "required"]


class _Named(Shape):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Shape):
    """A call in the history, or a reference to a tool."""

    id: str = ""
    function: _Named


class _Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] = Field(default_factory=list)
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
    tools: list[_Call]


class _Allowed(Shape):
    allowed_tools: _AllowedTools


class _Reasoning(Shape):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(None, ge=0)


class _Thinking(Shape):
    type: Literal["enabled", "disabled"]


class Body(CompletionFields):
    messages: list[_Message]
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _Mode | _Call | _Allowed = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    # Front ends have five ways to switch thinking.
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning = _Reasoning(max_tokens=None)
    thinking: _Thinking | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False


def translate(body: Body, service: Service) -> tuple[Job, "ChatWriter"]:
    logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
    job = body.job(read_chat(body, service), body.response_format.output(), logprobs=logprobs)
    return job, ChatWriter(body, service.name)


def read_chat(body: Body, service: Service) -> Chat:
    tools = []
    for tool in body.tools:
        if function := tool.function:
            tools.append(
                Tool(function.name, function.description, function.parameters, function.strict)
            )
        elif tool.type == "function":
            raise ApiError(400, "a function tool needs a 'function' object", param="tools")
        else:
            service.note_skipped("tool of type", tool.type)
    choice, names = _mode_and_tools(body.tool_choice)
    implied, effort = thinking_for(body.reasoning_effort or body.reasoning.effort)
    typed = body.thinking.type == "enabled" if body.thinking else None
    switches = (body.enable_thinking, body.reasoning.enabled, typed, implied)
    return Chat(
        [_message(message) for message in body.messages],
        tools,
        tool_choice=choice,
        callable_tools=None if names is None else frozenset(one.function.name for one in names),
        parallel_calls=body.parallel_tool_calls and not isinstance(body.tool_choice, _Call),
        thinking=next((switch for switch in switches if switch is not None), None),
        thinking_budget=body.reasoning.max_tokens,
        effort=effort,
        continues=body.continue_final_message,
        template_options=body.chat_template_kwargs,
    )


def _mode_and_tools(choice: _Mode | _Call | _Allowed) -> tuple[_Mode, list[_Call] | None]:
    if isinstance(choice, _Call):
        return "required", [choice]
    if isinstance(choice, _Allowed):
        return choice.allowed_tools.mode, choice.allowed_tools.tools
    return choice, None


def _message(message: _Message) -> dict[str, Any]:
    return {
        "role": message.role,
        "content": joined_text(message.content, from_tool=message.role == "tool"),
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [
            {"id": call.id, "name": call.function.name, "arguments": call.function.arguments}
            for call in message.tool_calls
        ],
        "tool_call_id": message.tool_call_id,
    }


class ChatWriter(ChunkWriter):
    def __init__(self, body: Body, model: str) -> None:
        super().__init__(body, model, "chatcmpl-", "chat.completion.chunk")
        self._n = body.n
        self._scores = body.logprobs or body.top_logprobs > 0
        self._calls: Counter[int] = Counter()

    def whole(self, answers: Sequence[Answer], usage: Usage) -> dict[str, Any]:
        choices = []
        for index, answer in enumerate(answers):
            content = answer.content or (None if answer.calls else "")
            message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
            if answer.reasoning:
                message["reasoning_content"] = answer.reasoning
            if answer.calls:
                message["tool_calls"] = [_call(*call) for call in answer.calls]
            logprobs = _logprobs(answer.scores) if self._scores else None
            fields = {"message": message, "logprobs": logprobs, "finish_reason": answer.end.reason}
            choices.append({"index": index, **fields})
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
                chunk = self._call_chunk(choice, _call(event.name, event.arguments))
                self._calls[choice] += 1
                return chunk
            case Scored():
                return self.chunk(choice, f'"delta":{{}},"logprobs":{dumps(_logprobs([event]))}')
            case Ended():
                return self.chunk(choice, '"delta":{}', quote(event.reason))

    def _call_chunk(self, choice: int, fields: dict[str, Any]) -> str:
        delta = {"tool_calls": [{"index": self._calls[choice], **fields}]}
        return self.chunk(choice, f'"delta":{dumps(delta)}')


def _call(name: str, arguments: str) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _logprobs(scores: Sequence[Scored]) -> dict[str, Any]:
    def entry(token: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}

    content = [
        entry(score.token, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}
        for score in scores
    ]
    return {"content": content, "refusal": None}
