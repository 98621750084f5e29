"""Gemma 4. Arguments are like JSON, with bare keys and a token for the quotation mark.

<|channel>thought
Hm.<channel|><|tool_call>call:look{at:<|"|>sky<|"|>,times:2}<tool_call|>
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.text.grammar.lark import literal, raw_string, value_json
from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import read_name
from headrace.text.parsers.reasoning import ReasoningParser
from headrace.text.parsers.scanner import Markers, Reading, Scanner
from headrace.text.parsers.tool_parser import Call, Frame, ToolParser
from headrace.text.schemas import Alternative, Schema, alternatives
from headrace.text.templates.conversation import Message, answered, words_as_reasoning
from headrace.text.tools import Tool

_QUOTE = '<|"|>'
_STRING_END = Markers(_QUOTE)
_BARE = re.compile(r"[^][{}<:,]*")
_SCALARS = ("boolean", "integer", "null", "number")


class BracedCalls(ToolParser):
    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        if not (yield from scanner.take("call:")):
            return False
        call.name = yield from read_name(scanner)
        if not (yield from scanner.sees("{")):
            return False
        pieces: list[str] = []
        depth = 0
        while True:
            word = (yield from scanner.span(_BARE)).strip()
            if (yield from scanner.take(_QUOTE)):
                text: list[str] = []
                yield from scanner.until(_STRING_END, text.append)
                pieces += (word, json.dumps("".join(text), ensure_ascii=False))
                continue
            if not (yield from scanner.sees(*"{}[]:,")):
                return False
            mark = yield from scanner.character()
            if word and mark == ":" and not word.startswith('"'):
                word = json.dumps(word, ensure_ascii=False)
            # The template shows the model Python's None.
            pieces += ("null" if word == "None" else word, f"{mark} " if mark in ":," else mark)
            depth += (mark in "{[") - (mark in "}]")
            if depth == 0:
                call.arguments = "".join(pieces)
                return True

    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        values = _ValueRules(rule, tool)
        arguments = values.rule([{"type": "object", **tool.parameters}], tool.name)
        return [f"{rule}: {literal(f'call:{tool.name}')} {arguments}", *values.written()]


class _ValueRules:
    """Lark rules for the values that a tool's schemas allow."""

    def __init__(self, prefix: str, tool: Tool) -> None:
        self._prefix, self._tool, self._root = prefix, tool, tool.parameters
        self._names: dict[tuple[int, ...], str] = {}
        self._wanted: list[tuple[str, Sequence[Any], str]] = []

    def rule(self, schemas: Sequence[Any], field: str) -> str:
        """Its name. A schema that refers to itself gets the same rule again."""
        if (key := tuple(map(id, schemas))) not in self._names:
            self._names[key] = f"{self._prefix}_{len(self._names)}"
            self._wanted.append((self._names[key], schemas, field))
        return self._names[key]

    def written(self) -> list[str]:
        rules: list[str] = []
        for rule, schemas, field in self._wanted:  # which grows meanwhile
            options, forms = alternatives(schemas, self._root), []
            if strings := [one for one in options if one.allows("string")]:
                rules += raw_string(f"{rule}_text", strings, _QUOTE, field, self._tool)
                forms.append(f"{literal(_QUOTE)} {rule}_text")
            if scalars := [kind for kind in _SCALARS if any(one.allows(kind) for one in options)]:
                forms.append(value_json(options, scalars, self._root))
            for index, one in enumerate(options):
                if one.allows("array"):
                    forms.append(self._array(one, field))
                if one.allows("object"):
                    rules += self._object(f"{rule}_o{index}", one, field)
                    forms.append(f'"{{" {rule}_o{index} "}}"')
            rules.append(f"{rule}: {' | '.join(forms)}")
        return rules

    def _array(self, option: Alternative, field: str) -> str:
        item = self.rule(option.stated("items"), field)
        least, most = max(option.counts("minItems"), default=0), option.counts("maxItems")
        if most and min(most) == 0:
            return '"[]"'
        more = f'("," {item}){{{max(least - 1, 0)},{min(most) - 1 if most else ""}}}'
        return f'"[" ({item} {"" if 1 in most else more}){"" if least else "?"} "]"'

    def _object(self, rule: str, option: Alternative, field: str) -> list[str]:
        """Keys are sorted, as the template shows them to the model."""
        properties, needed = option.properties, option.required
        if not properties:
            if False in (others := option.stated("additionalProperties")):
                return [f"{rule}:"]
            pair = rf'/[\w.$@-]+/ ":" {self.rule(others, field)}'
            return [f'{rule}: ({pair} ("," {pair})*)?']
        # `first` has no pair before it, and `next` has one.
        names = sorted(properties, key=str.lower)
        rules = [
            f"{rule}: {rule}_first0",
            f"{rule}_first{len(names)}:",
            f"{rule}_next{len(names)}:",
        ]
        for at, name in enumerate(names):
            pair = f"{literal(f'{name}:')} {self.rule(properties[name], name)} {rule}_next{at + 1}"
            for place, comma in (("first", ""), ("next", '","')):
                skipped = "" if name in needed else f" | {rule}_{place}{at + 1}"
                rules.append(f"{rule}_{place}{at}: {comma} {pair}{skipped}")
        return rules


def _adapt(conversation: list[Message]) -> list[Message]:
    """The template puts a call's words after its results, and ends the model's turn there."""
    conversation = answered(conversation)
    asked = max(index for index, turn in enumerate(conversation) if turn["role"] == "user")
    return [*conversation[:asked], *map(words_as_reasoning, conversation[asked:])]


FORMATS = [
    ChatFormat(
        "gemma4",
        signature="<|tool_call>call:NAME{",
        tools=BracedCalls(
            frame=Frame(before="<|tool_call>", after="<tool_call|>"), inner_markers=(_QUOTE,)
        ),
        reasoning=ReasoningParser("<|channel>thought", "<channel|>"),
        stops=("<eos>", "<turn|>", "<|tool_response>"),
        adapt=_adapt,
    )
]
