"""Mistral's three generations.

[TOOL_CALLS][{"name": "look", "arguments": {"at": "sky"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]look[CALL_ID]a1b2c3d4e[ARGS]{"at": "sky"}
[TOOL_CALLS]look[ARGS]{"at": "sky"}
"""

import hashlib
from collections.abc import Mapping

from headrace.text.grammar.lark import arguments_json, literal
from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import JsonCalls, read_json, read_name
from headrace.text.parsers.reasoning import ReasoningParser
from headrace.text.parsers.scanner import Reading, Scanner
from headrace.text.parsers.tool_parser import Call, Frame, ToolParser
from headrace.text.schemas import Schema
from headrace.text.templates.conversation import Message
from headrace.text.tools import Tool

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_LENGTH = 9
_ID_RULE = f"/[a-zA-Z0-9]{{{_ID_LENGTH}}}/"


class ListedCalls(JsonCalls):
    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        identified = rf'(", \"id\": \"" {_ID_RULE} "\"")?'
        return [
            f'{rule}: {literal(self._head(tool.name))} {arguments_json(tool)} {identified} "}}"'
        ]


class NamedCalls(ToolParser):
    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        call.name = yield from read_name(scanner)
        if (yield from scanner.take(_ID)):
            yield from read_name(scanner)
        yield from scanner.take(_ARGUMENTS)
        call.arguments = yield from read_json(scanner)
        return True

    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        head = f"{literal(tool.name)} ({literal(_ID)} {_ID_RULE})? {literal(_ARGUMENTS)}"
        return [f"{rule}: {head} {arguments_json(tool)}"]


class InlineReasoning(ReasoningParser):
    def recalled(self, message: Message) -> Message:
        thought = f"{self.opener}{message['reasoning_content']}{self.closer}"
        return message | {"content": thought + message["content"]}


def _adapt(conversation: list[Message]) -> list[Message]:
    """The templates demand ids of nine characters, and a reply in words to every question."""
    result: list[Message] = []
    for message in conversation:
        if message["role"] == "tool":
            message = message | {"tool_call_id": _short(message.get("tool_call_id", ""))}
        elif "tool_calls" in message:
            calls = [call | {"id": _short(call["id"])} for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        elif message["role"] == "assistant":
            message = message | {"content": message["content"] or " "}
        elif result and (result[-1]["role"] == "tool" or "tool_calls" in result[-1]):
            result.append({"role": "assistant", "content": " "})
        result.append(message)
    return result


def _short(call_id: str) -> str:
    if len(call_id) == _ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:_ID_LENGTH]


_THINKING = InlineReasoning("[THINK]", "[/THINK]")

FORMATS = [
    ChatFormat(
        "mistral-list",
        signature=_CALLS + '[{"name": "NAME"',
        tools=ListedCalls(
            frame=Frame(opening=f"{_CALLS}[", separator=", ", closing="]"),
        ),
        reasoning=_THINKING,
        adapt=_adapt,
    ),
    ChatFormat(
        "mistral",
        signature=f"{_CALLS}NAME[",
        tools=NamedCalls(frame=Frame(before=_CALLS), inner_markers=(_ID, _ARGUMENTS)),
        reasoning=_THINKING,
        adapt=_adapt,
    ),
]
