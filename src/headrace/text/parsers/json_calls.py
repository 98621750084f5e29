"""Tool calls whose arguments are JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from headrace.text.grammar.lark import arguments_json, literal
from headrace.text.parsers.scanner import Reading, Scanner
from headrace.text.parsers.tool_parser import Call, ToolParser
from headrace.text.parsers.values import load_json
from headrace.text.schemas import Schema
from headrace.text.tools import Tool

_NAME = re.compile(r"[^<>\[{\n]*")
_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_BRACKETS = re.compile(r'[^][{}"<]*')
_IN_STRING = re.compile(r'[^"\\]*')
_ESCAPED_CONTROLS = {code: f"\\u{code:04x}" for code in range(32)}


@dataclass(frozen=True, kw_only=True)
class JsonCalls(ToolParser):
    """A call is one object, with its name and arguments."""

    arguments_key: str = "arguments"

    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        return read_json_call(scanner, call)

    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        return [f'{rule}: {literal(self._head(tool.name))} {arguments_json(tool)} "}}"']

    def write_call(self, name: str, arguments: str) -> str:
        return f"{self._head(name)}{arguments}}}"

    def _head(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


@dataclass(frozen=True, kw_only=True)
class NamedJsonCalls(ToolParser):
    """A call is its name, and then an object of arguments."""

    before_name: str = ""
    after_name: str
    after_arguments: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, self.write_call("", ""))

    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        if not (yield from scanner.take(self.before_name)):
            return False
        call.name = yield from read_name(scanner)
        if not (yield from scanner.skip(self.after_name.strip())):
            return False
        call.arguments = yield from read_json(scanner)
        yield from scanner.skip(*self.after_arguments.split())
        return True

    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        head = literal(f"{self.before_name}{tool.name}{self.after_name}")
        return [f"{rule}: {head} {arguments_json(tool)} {literal(self.after_arguments)}"]

    def write_call(self, name: str, arguments: str) -> str:
        return f"{self.before_name}{name}{self.after_name}{arguments}{self.after_arguments}"


def read_name(scanner: Scanner) -> Reading[str]:
    return (yield from scanner.span(_NAME)).strip()


def read_json_call(scanner: Scanner, call: Call) -> Reading[bool]:
    """One object with a name and arguments, in either order."""
    if not (yield from scanner.take("{")):
        return False
    has_arguments = False
    while True:
        key = _string((yield from read_json(scanner)))
        yield from scanner.span()
        if key is None or not (yield from scanner.take(":")):
            return False
        value = yield from read_json(scanner)
        if key == "name" and not call.name:
            call.name = _string(value) or ""
        elif key in ("arguments", "parameters") and not has_arguments:
            # Some models quote the whole object.
            call.arguments = "{}" if value == "null" else _string(value) or value
            has_arguments = True
        yield from scanner.span()
        if not (yield from scanner.take(",")):
            return (yield from scanner.take("}"))


def read_json(scanner: Scanner) -> Reading[str]:
    """One value's text, by its brackets and quotes. A tag outside a string ends it."""
    yield from scanner.span()
    if not (yield from scanner.sees("{", "[", '"')):
        return (yield from scanner.span(_SCALAR))
    pieces: list[str] = []
    depth = 0
    while not (yield from scanner.sees("<")) and (mark := (yield from scanner.character())):
        pieces.append(mark)
        if mark == '"':
            yield from _rest_of_string(scanner, pieces)
        else:
            depth += 1 if mark in "{[" else -1
        if depth == 0:
            break
        yield from scanner.run(_BETWEEN_BRACKETS, pieces.append)
    return "".join(pieces)


def _rest_of_string(scanner: Scanner, pieces: list[str]) -> Reading[None]:
    while True:
        # Models put real newlines in strings, which JSON forbids.
        pieces.append((yield from scanner.span(_IN_STRING)).translate(_ESCAPED_CONTROLS))
        pieces.append((yield from scanner.character()))
        if pieces[-1] != "\\":
            return
        pieces.append((yield from scanner.character()))


def _string(text: str) -> str | None:
    try:
        return str(load_json(text)).encode(errors="replace").decode() if text[:1] == '"' else None
    except ValueError:
        return None
