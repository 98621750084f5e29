"""DeepSeek: JSON in a fence (V3, R1), bare JSON (V3.1), and DSML tags (V3.2, V4)."""

import json
from collections.abc import Mapping

from headrace.text.grammar.lark import literal, tagged_arguments
from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import NamedJsonCalls
from headrace.text.parsers.scanner import Markers, Reading, Scanner
from headrace.text.parsers.tagged_values import json_object, read_tagged_value
from headrace.text.parsers.tool_parser import Call, Frame, ToolParser
from headrace.text.parsers.values import typed_values
from headrace.text.schemas import Schema
from headrace.text.tools import Tool

_CALLS, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _CALL_END, _SEPARATOR = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
_INVOKE, _INVOKE_END = '<｜DSML｜invoke name="', "</｜DSML｜invoke>"
_PARAMETER, _PARAMETER_END = '<｜DSML｜parameter name="', "</｜DSML｜parameter>"
_SWITCHES = ("enable_thinking", "thinking")


class DsmlCalls(ToolParser):
    """Each parameter says whether it is a raw string or JSON."""

    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        if not (yield from scanner.take(_INVOKE)):
            return False
        call.name = yield from _attribute(scanner)
        if not (yield from scanner.take(">")):
            return False
        values = {}
        while (yield from scanner.skip(_PARAMETER)):
            key = yield from _attribute(scanner)
            kind = (yield from _attribute(scanner)) if (yield from scanner.skip('string="')) else ""
            if not (yield from scanner.take(">")):
                return False
            value = yield from read_tagged_value(scanner, _PARAMETER_END, (_PARAMETER, _INVOKE_END))
            if value is None:
                return False
            if kind == "true":
                values[key] = json.dumps(value, ensure_ascii=False)
            else:
                values |= typed_values({key: value}, {} if kind else schemas.get(call.name, {}))
        call.arguments = json_object(values)
        return (yield from scanner.take(_INVOKE_END))

    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        head = literal(f'{_INVOKE}{tool.name}">\n')
        arguments = tagged_arguments(
            f"{rule}_arguments",
            tool,
            lambda name, string: literal(f'{_PARAMETER}{name}" string="{json.dumps(string)}">'),
            closer=f"{_PARAMETER_END}\n",
        )
        return [f"{rule}: {head} {rule}_arguments {literal(_INVOKE_END)}", *arguments]


def _attribute(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from scanner.until(Markers('"'), pieces.append)
    return "".join(pieces)


def _dsml(name: str, block: str) -> ChatFormat:
    opening = f"<｜DSML｜{block}>"
    frame = Frame(opening=f"{opening}\n", after="\n", closing=f"</｜DSML｜{block}>")
    return ChatFormat(
        name, f"{opening}{_INVOKE}NAME", DsmlCalls(frame=frame), thinking_switches=_SWITCHES
    )


FORMATS = [
    ChatFormat(
        "deepseek-v3",
        signature=f"{_CALL}function{_SEPARATOR}NAME",
        tools=NamedJsonCalls(
            frame=Frame(_CALLS, _CALL, _CALL_END, "\n", _CALLS_END),
            before_name=f"function{_SEPARATOR}",
            after_name="\n```json\n",
            after_arguments="\n```",
        ),
        hints=(_CALLS, "```json"),
    ),
    ChatFormat(
        "deepseek-v3.1",
        signature=f"{_CALL}NAME{_SEPARATOR}",
        tools=NamedJsonCalls(
            frame=Frame(_CALLS, _CALL, _CALL_END, "", _CALLS_END), after_name=_SEPARATOR
        ),
        hints=(_CALLS,),
        thinking_switches=_SWITCHES,
    ),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
]
