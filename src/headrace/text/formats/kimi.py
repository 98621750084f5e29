"""Kimi K2, whose calls are known by the tool's name and their number in the conversation.

<|tool_call_begin|>functions.look:0<|tool_call_argument_begin|>{"at": "sky"}<|tool_call_end|>
"""

import re
from collections.abc import Mapping
from itertools import count

from headrace.text.grammar.lark import arguments_json, literal
from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import NamedJsonCalls
from headrace.text.parsers.scanner import Reading, Scanner
from headrace.text.parsers.tool_parser import Call, Frame
from headrace.text.schemas import Schema
from headrace.text.templates.conversation import Message
from headrace.text.tools import Tool

_SECTION, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _CALL_END = "<|tool_call_begin|>", "<|tool_call_end|>"


class NumberedCalls(NamedJsonCalls):
    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        well_formed = yield from super().read_call(scanner, call, schemas)
        call.name = re.sub(r":\d+$", "", call.name)
        return well_formed

    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        name = literal(f"{self.before_name}{tool.name}:")
        return [f"{rule}: {name} /[0-9]{{1,4}}/ {literal(self.after_name)} {arguments_json(tool)}"]

    def write_call(self, name: str, arguments: str) -> str:
        return super().write_call(f"{name}:0", arguments)


def _adapt(conversation: list[Message]) -> list[Message]:
    numbers, ids, result = count(), {}, []
    for message in conversation:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                ids[call["id"]] = f"functions.{call['function']['name']}:{next(numbers)}"
                calls.append(call | {"id": ids[call["id"]]})
            message = message | {"tool_calls": calls}
        elif message.get("tool_call_id") in ids:
            message = message | {"tool_call_id": ids[message["tool_call_id"]]}
        result.append(message)
    return result


FORMATS = [
    ChatFormat(
        "kimi-k2",
        signature=f"{_SECTION}{_CALL}",
        tools=NumberedCalls(
            frame=Frame(_SECTION, _CALL, _CALL_END, "", _SECTION_END),
            before_name="functions.",
            after_name="<|tool_call_argument_begin|>",
        ),
        hints=(_SECTION,),
        adapt=_adapt,
    )
]
