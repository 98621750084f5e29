"""GLM-4.5 and later, and Flint. Some versions put a line break after each part.

<tool_call>look<arg_key>at</arg_key><arg_value>sky</arg_value></tool_call>
"""

from collections.abc import Mapping

from headrace.text.grammar.lark import literal, tagged_arguments
from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import read_name
from headrace.text.parsers.scanner import Markers, Reading, Scanner
from headrace.text.parsers.tagged_values import json_object, read_tagged_value
from headrace.text.parsers.tool_parser import Call, Frame, ToolParser
from headrace.text.parsers.values import typed_values
from headrace.text.schemas import Schema
from headrace.text.tools import Tool

_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_CALL_END = "</tool_call>"
_BREAK = r'"\n"?'


class KeyValueCalls(ToolParser):
    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        call.name = yield from read_name(scanner)
        values = {}
        while (yield from scanner.skip(_KEY)):
            key: list[str] = []
            yield from scanner.until(Markers(_KEY_END), key.append)
            yield from scanner.span()
            if not (yield from scanner.take(_VALUE)):
                return False
            value = yield from read_tagged_value(scanner, _VALUE_END, (_KEY, _CALL_END))
            if value is None:
                return False
            values["".join(key).strip()] = value
        call.arguments = json_object(typed_values(values, schemas.get(call.name, {})))
        return (yield from scanner.sees(_CALL_END))

    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        arguments = tagged_arguments(
            f"{rule}_arguments",
            tool,
            lambda name, _: f"{literal(_KEY + name + _KEY_END)} {_BREAK} {literal(_VALUE)}",
            closer=_VALUE_END,
            after=_BREAK,
        )
        return [f"{rule}: {literal(tool.name)} {_BREAK} {rule}_arguments", *arguments]


FORMATS = [
    ChatFormat(
        "glm",
        signature=f"<tool_call>NAME{_KEY}",
        tools=KeyValueCalls(
            frame=Frame(before="<tool_call>", after=_CALL_END),
            inner_markers=(_KEY, _KEY_END, _VALUE, _VALUE_END),
        ),
        stops=("<|user|>", "<|observation|>"),
    )
]
