"""Qwen3-Coder, and Qwen3.5 and later.

<tool_call>
<function=look>
<parameter=at>
sky
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Mapping

from headrace.text.grammar.lark import literal, tagged_arguments
from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import read_json_call
from headrace.text.parsers.scanner import Reading, Scanner
from headrace.text.parsers.tagged_values import json_object, read_tagged_value
from headrace.text.parsers.tool_parser import Call, Frame, ToolParser
from headrace.text.parsers.values import typed_values
from headrace.text.schemas import Schema
from headrace.text.tools import Tool

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_CALL_END = "</tool_call>"
_NAME = re.compile(r"[^<>\n]*")


class XmlCalls(ToolParser):
    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        if not (yield from scanner.take(_FUNCTION)):
            return (yield from read_json_call(scanner, call))  # its predecessor's form
        call.name = (yield from scanner.span(_NAME)).strip()
        if not (yield from scanner.take(">")):
            return False
        values = {}
        while (yield from scanner.skip(_PARAMETER)):
            key = (yield from scanner.span(_NAME)).strip()
            if not (yield from scanner.take(">")):
                return False
            value = yield from read_tagged_value(
                scanner,
                _PARAMETER_END,
                followers=(_PARAMETER, _FUNCTION_END, _CALL_END),
                unclosed=f"{_FUNCTION_END}\n{_CALL_END}",
            )
            if value is None:
                return False
            values[key] = value.removeprefix("\n").removesuffix("\n")
        call.arguments = json_object(typed_values(values, schemas.get(call.name, {})))
        return (yield from scanner.take(_FUNCTION_END)) or (yield from scanner.sees(_CALL_END))

    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        head = literal(f"{_FUNCTION}{tool.name}>\n")
        arguments = tagged_arguments(
            f"{rule}_arguments",
            tool,
            lambda name, _: literal(f"{_PARAMETER}{name}>\n"),
            closer=f"\n{_PARAMETER_END}\n",
        )
        return [f"{rule}: {head} {rule}_arguments {literal(_FUNCTION_END)}", *arguments]


FORMATS = [
    ChatFormat(
        "qwen-xml",
        signature="<tool_call><function=NAME>",
        tools=XmlCalls(
            frame=Frame(before="<tool_call>\n", after=f"\n{_CALL_END}", separator="\n"),
            slips={_FUNCTION: f"<tool_call>\n{_FUNCTION}"},
        ),
    )
]
