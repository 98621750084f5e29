"""Reading one tool call, in XML or in JSON, into a name and JSON arguments."""

import json
import re
from collections.abc import Mapping

from headrace.text.formats.arguments import Schema, load_json, properties, value_type
from headrace.text.formats.scanner import Markers, Reading, Scanner, Sink

FUNCTION_OPEN = "<function="

_NAME = re.compile(r"[^<>\n]*")
_UNCLOSED_END = "\n</function>\n</tool_call>"
_VALUE_ENDS = Markers("\n</parameter>", "</parameter>", _UNCLOSED_END)
_SCALAR = re.compile(r"[\w.+-]*")
_BETWEEN_BRACKETS = re.compile(r'[^][{}"<]*')
_IN_STRING = re.compile(r'[^"\\]*')
_ESCAPED_CONTROLS = {code: f"\\u{code:04x}" for code in range(32)}


class Call:
    def __init__(self) -> None:
        self.name = ""
        self.pieces: list[str] = []
        self.add = self.pieces.append

    def has_object(self) -> bool:
        try:
            return isinstance(load_json("".join(self.pieces)), dict)
        except ValueError:
            return False


def read_xml_call(scanner: Scanner, call: Call, schemas: Mapping[str, Schema]) -> Reading[bool]:
    """From just after `<function=` to the end of `</function>`."""
    call.name = (yield from scanner.span(_NAME)).strip()
    if not (yield from scanner.take(">")):
        return False
    schema = schemas.get(call.name, {})
    parameters = properties(schema)
    call.add("{")
    separator = ""
    while True:
        yield from scanner.span()
        if (yield from scanner.take("</function>")) or (yield from scanner.sees("</tool_call>")):
            break
        if not (yield from scanner.take("<parameter=")):
            return False
        key = (yield from scanner.span(_NAME)).strip()
        if not (yield from scanner.take(">")):
            return False
        call.add(f"{separator}{_dump(key)}: ")
        separator = ", "
        wanted = value_type(parameters.get(key, [schema.get("additionalProperties")]), schema)
        if wanted.is_plain_text:
            call.add('"')
            ending = yield from _xml_value(scanner, lambda text: call.add(_dump(text)[1:-1]))
            call.add('"' if ending else "")
        else:
            pieces: list[str] = []
            ending = yield from _xml_value(scanner, pieces.append)
            call.add(_dump(wanted.convert("".join(pieces))) if ending else "")
        if ending is None:
            return False
        if ending == _UNCLOSED_END:
            break
    call.add("}")
    return True


def _xml_value(scanner: Scanner, sink: Sink) -> Reading[str | None]:
    """Only one newline on each side is framing. A closing tag counts where structure follows."""
    yield from scanner.take("\n")
    while True:
        ending = yield from scanner.until(_VALUE_ENDS, sink)
        while ending not in (None, _UNCLOSED_END):
            space = yield from scanner.span()
            if (yield from scanner.sees("<parameter=", "</function>", "</tool_call>")):
                return ending
            closes_again = yield from scanner.take("</parameter>")
            sink(f"{ending}{space.removesuffix(chr(10)) if closes_again else space}")
            if not closes_again:
                break
            ending = ("\n" if space.endswith("\n") else "") + "</parameter>"
        else:
            return ending


def read_json_call(scanner: Scanner, call: Call) -> Reading[bool]:
    """One object with a name and arguments, in either order."""
    if not (yield from scanner.take("{")):
        return False
    has_arguments = False
    while True:
        key = yield from _json_string(scanner)
        yield from scanner.span()
        if key is None or not (yield from scanner.take(":")):
            return False
        yield from scanner.span()
        if key == "name" and not call.name:
            call.name = (yield from _json_string(scanner)) or ""
        elif key in ("arguments", "parameters") and not has_arguments:
            if (yield from scanner.sees('"')):  # some models quote the whole object
                call.add((yield from _json_string(scanner)) or "")
            elif not (yield from scanner.take("null")):
                yield from _json_value(scanner, call.add)
            else:
                call.add("{}")
            has_arguments = True
        else:
            yield from _json_value(scanner, lambda _: None)
        yield from scanner.span()
        if not (yield from scanner.take(",")):
            call.add("" if has_arguments else "{}")
            return (yield from scanner.take("}"))


def _json_string(scanner: Scanner) -> Reading[str | None]:
    yield from scanner.span()
    pieces: list[str] = []
    if (yield from scanner.sees('"')):
        yield from _json_value(scanner, pieces.append)
    try:
        return str(load_json("".join(pieces))).encode(errors="replace").decode()
    except ValueError:
        return None


def _json_value(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Pass on one value's text, by its brackets and quotes. A tag outside a string ends it."""
    if not (yield from scanner.sees("{", "[", '"')):
        yield from scanner.run(_SCALAR, sink)
        return
    depth = 0
    while not (yield from scanner.sees("<")) and (mark := (yield from scanner.character())):
        sink(mark)
        if mark == '"':
            yield from _rest_of_string(scanner, sink)
        else:
            depth += 1 if mark in "{[" else -1
        if depth == 0:
            return
        yield from scanner.run(_BETWEEN_BRACKETS, sink)


def _rest_of_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    while True:
        # Models put real newlines in strings, which JSON forbids.
        yield from scanner.run(_IN_STRING, lambda text: sink(text.translate(_ESCAPED_CONTROLS)))
        sink(mark := (yield from scanner.character()))
        if mark != "\\":
            return
        sink((yield from scanner.character()))


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
