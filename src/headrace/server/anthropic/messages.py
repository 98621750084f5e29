"""Anthropic's /v1/messages."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from headrace.frontend.events import Answer, Ended, Event, Usage
from headrace.frontend.job import Chat, Job
from headrace.server.content import Images, MessageContent, newest_question, read_content, read_text
from headrace.server.fields import ChatFields, Effort, Format, Items, Shape, ToolName
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.http.replies import quote
from headrace.server.service import Service
from headrace.server.writer import Writer, dropped, named_event, new_id
from headrace.text import Content, Reasoning, Tool, ToolCall, ToolChoice

# Claude Code's first system block differs between requests, which would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE = "headrace"  # clients must send one back; there is nothing to verify
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none"}
# Tools that Anthropic's servers run, and the traces of them in an assistant's turn.
_HOSTED_TOOL = re.compile("web_search|web_fetch|code_execution|advisor|tool_search_tool")
_HOSTED_BLOCK = re.compile(r"\w+_tool_(use|result)|redacted_thinking|mcp_tool_listing|fallback")


class _Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: MessageContent


class _Tool(Shape):
    type: str = "custom"
    name: ToolName | None = None
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False


class _ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(Shape):
    effort: Effort | None = None
    format: Format | None = None


class Body(ChatFields):
    messages: Items[_Message]
    system: MessageContent = ""
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _OutputConfig = _OutputConfig()
    output_format: Format | None = None


def translate(body: Body, service: Service) -> tuple[Job, "MessageWriter"]:
    if body.n != 1:
        raise unsupported("n")
    job = body.job(read_chat(body, service), body.output_config.format or body.output_format)
    return job, MessageWriter(service.name)


def read_chat(body: Body, service: Service) -> Chat:
    blocks = [body.system] if isinstance(body.system, str) else body.system
    system = "\n".join(t for t in map(read_text, blocks) if not t.startswith(_BILLING_HEADER))
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    newest = newest_question([message.role for message in body.messages])
    images = Images(body, service)
    for index, message in enumerate(body.messages):
        messages += _turns(message, images, index == newest, service)
    choice = body.tool_choice
    return body.chat(
        messages if body.messages else [],
        tools=list(_tools(body.tools, service)),
        tool_choice=_CHOICES.get(choice.type, "required"),
        callable_tools=frozenset({choice.name}) if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
        thinking=bool(service.settings.thinking),
        effort=body.output_config.effort,
        continues=True,
    )


def _tools(offered: list[_Tool], service: Service) -> Iterator[Tool]:
    # Without the hosted search, nothing would ever bring a deferred tool into the prompt.
    may_defer = not any(tool.type.startswith("tool_search_tool") for tool in offered)
    for tool in offered:
        if tool.name and tool.input_schema is not None:
            deferred = tool.defer_loading and may_defer
            yield Tool(tool.name, tool.description, tool.input_schema, tool.strict, deferred)
        elif _HOSTED_TOOL.match(tool.type):
            service.note_skipped("tool of type", tool.type)
        elif tool.type == "custom":
            raise ApiError(400, "a tool needs a name and an input_schema", param="tools")
        else:
            raise unsupported(f"a tool of type {tool.type[:40]!r}", "give it an input_schema")


def _turns(
    message: _Message, images: Images, newest: bool, service: Service
) -> Iterator[dict[str, Any]]:
    """Tool results come as blocks of a user's message, and become messages of their own."""
    said, thoughts, calls, has_results = [], [], [], False
    for block in [message.content] if isinstance(message.content, str) else message.content:
        match block:
            case {"type": "tool_result", **result}:
                has_results = True
                content = read_content(result.get("content"), images)
                if result.get("is_error"):
                    content = (
                        f"Error: {content}"
                        if isinstance(content, str)
                        else [{"text": "Error:"}, *content]
                    )
                call_id = read_text(result.get("tool_use_id"))
                yield {"role": "tool", "content": content, "tool_call_id": call_id}
            case {"type": "tool_use", **call}:
                named = {key: read_text(call.get(key)) for key in ("id", "name")}
                calls.append(named | {"arguments": call.get("input")})
            case {"type": "thinking", **thought}:
                thoughts.append(read_text(thought.get("thinking")))
            case {"type": str(kind)} if _HOSTED_BLOCK.fullmatch(kind[:80]):
                service.note_skipped("block of type", kind)
            case _:
                said.append(block)
    if said or not has_results:
        yield {
            "role": message.role,
            "content": read_content(said, images, newest and not has_results),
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
        blocks += [_tool_use(call.name, json.loads(call.arguments)) for call in answer.calls]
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
        return named_event("error", **error.for_anthropic())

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
    reason = "model_context_window_exceeded" if end.context_full else _STOP_REASONS[end.reason]
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: Usage) -> dict[str, int]:
    """Here `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        **dropped(usage),
    }
