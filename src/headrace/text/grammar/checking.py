"""Checking a finished call against its tool's schema.

The constraint binds calls that begin in the usual way. Models also call from inside their
reasoning, or leave the opening out, and such a call must not escape `strict`.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from headrace.errors import RequestError
from headrace.text.grammar.compiler import GrammarCompiler
from headrace.text.grammar.lark import arguments_json
from headrace.text.grammar.matchers import Matcher
from headrace.text.reply.parts import ToolCall
from headrace.text.schemas import Schema, alternatives
from headrace.text.tools import Tool

_DECODER = msgspec.json.Decoder(float_hook=msgspec.Raw)  # numbers keep their spelling


class StrictCalls:
    def __init__(self, compiler: GrammarCompiler, tools: Sequence[Tool]) -> None:
        self._index = compiler.index
        self._tools = {tool.name: (number, tool) for number, tool in enumerate(tools)}
        forms = (f'"{number}:" {arguments_json(tool)}' for number, tool in self._tools.values())
        self._grammar = compiler.compile(f"start: {' | '.join(forms)}\n")

    def accepts(self, call: ToolCall) -> bool:
        if call.name not in self._tools:
            return True
        number, tool = self._tools[call.name]
        try:
            value = _DECODER.decode(call.arguments)
            return self._fits(number, value) or self._fits(
                number, _ordered(value, [tool.parameters], tool.parameters)
            )
        except (msgspec.DecodeError, UnicodeError, RecursionError, RequestError):
            return False

    def _fits(self, number: int, value: Any) -> bool:
        # llguidance takes DEL only as an escape.
        text = msgspec.json.encode(value).decode().replace("\x7f", "\\u007f")
        tokens = self._index.greedy_tokenize(f"{number}:{text}")
        return Matcher(self._grammar).allowed_of(tokens) == len(tokens)


def _ordered(value: Any, schemas: list[Any], root: Schema) -> Any:
    """llguidance demands keys in the schema's order, which the schema itself does not."""
    if not isinstance(value, list | dict):
        return value
    options = alternatives(schemas, root)
    if isinstance(value, list):
        items = [schema for option in options for schema in option.stated("items")]
        return [_ordered(item, items, root) for item in value]
    known = max(
        (one.properties for one in options), key=lambda p: len(p.keys() & value), default={}
    )
    keys = [*(key for key in known if key in value), *(key for key in value if key not in known)]
    return {key: _ordered(value[key], known.get(key, []), root) for key in keys}
