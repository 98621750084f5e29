"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from headrace.server.fields import (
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
from headrace.server.http.replies import Writer, dumps, named_event, new_id, quote
from headrace.server.job import Answer, Chat, Ended, Event, Job, Usage
from headrace.server.service import Service
from headrace.text import Content, Reasoning, Tool, ToolCall

# Claude Code's first system block differs between requests, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE = "headrace"  # clients must send one back; there is nothing to verify
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_CHOICES: dict[str, Literal["auto", "none", "required"]] = {"auto": "auto", "none": "none"}


class _Block(TextPart):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | list[TextPart] = ""
    is_error: bool = False


class _Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Shape):
    type: str = "custom"
    name: ToolName | None = None
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class _ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Shape):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0)


class _OutputConfig(Shape):
    effort: Effort | None = None
    format: Format | None = None


class Body(Generation):
    messages: list[_Message]
    system: str | list[TextPart] = ""
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking(budget_tokens=None)
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format | None = None


def translate(body: Body, service: Service) -> tuple[Job, "MessageWriter"]:
    if body.n != 1:
        raise unsupported("n")
    wanted = body.output_config.format or body.output_format
    job = body.job(read_chat(body, service), wanted.output() if wanted else None)
    return job, MessageWriter(service.name)


def read_chat(body: Body, service: Service) -> Chat:
    system = [TextPart(text=body.system)] if isinstance(body.system, str) else body.system
    system = [part for part in system if not (part.text or "").startswith(_BILLING_HEADER)]
    messages = [{"role": "system", "content": text}] if (text := joined_text(system)) else []
    messages += [turn for message in body.messages for turn in _turns(message, service)]
    tools = []
    for tool in body.tools:
        if tool.name and tool.input_schema is not None:
            tools.append(Tool(tool.name, tool.description, tool.input_schema, tool.strict))
        elif tool.type == "custom":
            raise ApiError(400, "a tool needs a name and an input_schema", param="tools")
        else:
            service.note_skipped("tool of type", tool.type)
    choice = body.tool_choice
    return Chat(
        messages if body.messages else [],
        tools,
        tool_choice=_CHOICES.get(choice.type, "required"),
        callable_tools=frozenset({choice.name}) if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
        thinking=body.thinking.type != "disabled",
        thinking_budget=body.thinking.budget_tokens,
        effort=thinking_for(body.output_config.effort)[1],
        continues=True,
    )


def _turns(message: _Message, service: Service) -> Iterator[dict[str, Any]]:
    """Tool results come as blocks of a user's message, and become messages of their own."""
    blocks = [_Block(text=message.content)] if isinstance(message.content, str) else message.content
    texts: list[TextPart] = []
    thoughts, calls, has_results = [], [], False
    for block in blocks:
        if block.type == "tool_result":
            has_results = True
            result = joined_text(block.content, from_tool=True)
            content = f"Error: {result}" if block.is_error else result
            yield {"role": "tool", "content": content, "tool_call_id": block.tool_use_id}
        elif block.type == "tool_use":
            calls.append({"id": block.id, "name": block.name, "arguments": block.input})
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.text is None and message.role != "user":
            service.note_skipped("block of type", block.type)
        else:
            texts.append(block)
    if texts or not has_results:
        yield {
            "role": message.role,
            "content": joined_text(texts, from_tool=has_results),
            "reasoning_content": "\n".join(thoughts),
            "tool_calls": calls,
        }


class MessageWriter(Writer):
    def __init__(self, model: str) -> None:
        self._envelope = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._envelope["model"] = model
        self._index = -1
        self._open: str | None = None  # the type of the block being written
        self._ended = Ended("stop")

    def whole(self, answers: Sequence[Answer], usage: Usage) -> dict[str, Any]:
        (answer,) = answers
        blocks = [_thinking(answer.reasoning, _SIGNATURE)] if answer.reasoning else []
        blocks += [{"type": "text", "text": answer.content}] if answer.content else []
        blocks += [_tool_use(name, json.loads(arguments)) for name, arguments in answer.calls]
        return self._envelope | {"content": blocks, **_stop(answer.end), "usage": _usage(usage)}

    def begin(self, usage: Usage) -> str:
        unended = {"stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}
        return named_event("message_start", message={**self._envelope, "content": [], **unended})

    def write(self, choice: int, event: Event) -> str:
        match event:
            case Content():
                start = "" if self._open == "text" else self._start({"type": "text", "text": ""})
                return start + self._delta("text_delta", "text", event.text)
            case Reasoning():
                start = "" if self._open == "thinking" else self._start(_thinking("", ""))
                return start + self._delta("thinking_delta", "thinking", event.text)
            case ToolCall():
                start = self._start(_tool_use(event.name, {}))
                arguments = self._delta("input_json_delta", "partial_json", event.arguments)
                return start + arguments + self._close()
            case Ended():
                self._ended = event
        return self._close()

    def end(self, usage: Usage) -> str:
        last = named_event("message_delta", delta=_stop(self._ended), usage=_usage(usage))
        return last + named_event("message_stop")

    def fail(self, error: ApiError) -> str:
        return f"event: error\ndata: {dumps(error.for_anthropic())}\n\n"

    def keep_alive(self) -> str:
        return super().keep_alive() + named_event("ping")

    def _start(self, block: dict[str, Any]) -> str:
        closing = self._close()
        self._index += 1
        self._open = block["type"]
        return closing + named_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, field: str, text: str) -> str:
        return (
            'event: content_block_delta\ndata: {"type":"content_block_delta",'
            f'"index":{self._index},"delta":{{"type":"{kind}","{field}":{quote(text)}}}}}\n\n'
        )

    def _close(self) -> str:
        kind, self._open = self._open, None
        if kind is None:
            return ""
        signed = self._delta("signature_delta", "signature", _SIGNATURE) * (kind == "thinking")
        return signed + named_event("content_block_stop", index=self._index)


def _thinking(text: str, signature: str) -> dict[str, Any]:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _tool_use(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}


def _stop(end: Ended) -> dict[str, Any]:
    if end.reason == "stop" and end.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": end.stop_string}
    return {"stop_reason": _STOP_REASONS[end.reason], "stop_sequence": None}


def _usage(usage: Usage) -> dict[str, int]:
    """Here `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }
