"""Pieces of llguidance's Lark grammars."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from headrace.errors import RequestError
from headrace.text.schemas import Alternative, Schema, alternatives, properties, required
from headrace.text.tools import Tool

# Bounded white space, or a small model may never leave it. Pretty-printing still fits.
_SPACING = {
    "whitespace_flexible": False,
    "item_separator": r",( |\n[ \t]{0,32})?",
    "key_separator": ": ?",
}

_DATE = (
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_PART = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
# The usual spellings of each format, for strings that are written without JSON's quotes.
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": f"[a-z][a-z0-9+.-]*://({_HOST}(:[0-9]+)?)?([/?]{_URI_PART})?(#{_URI_PART})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_ASCII_CLASSES = {"d": "[0-9]", "w": "[0-9a-zA-Z_]", "D": "[^0-9]", "W": "[^0-9a-zA-Z_]"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda hit: escapes.get(hit[0], hit[0]), pattern) + "/"


def schema_json(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING})


def arguments_json(tool: Tool) -> str:
    return schema_json({"type": "object", **tool.parameters})


def value_json(options: Sequence[Alternative], types: Sequence[str], root: Schema) -> str:
    """A JSON value that fits one of `options`, and has one of `types`."""
    forms = [{"allOf": list(one.parts)} if one.parts else {} for one in options]
    shared = ("$defs", "definitions") if '"$ref"' in json.dumps(forms) else ()
    definitions = {key: root[key] for key in shared if key in root}
    return schema_json(definitions | {"type": list(types), "anyOf": forms})


def tagged_arguments(
    rule: str, tool: Tool, opener: Callable[[str, bool], str], closer: str, after: str = ""
) -> list[str]:
    """Rules for arguments between tags, in the schema's order: strings raw, and others as JSON.

    `opener` gives the Lark for a parameter's name and for whether its value is a string. `after`
    is Lark that follows each argument.
    """
    root, steps, rules = tool.parameters, [], []
    needed = required(root)
    for index, (name, schemas) in enumerate(properties(root).items()):
        value, options = f"{rule}_{index}", alternatives(schemas, root)
        forms = []
        if strings := [one for one in options if one.allows("string")]:
            rules += raw_string(f"{value}_text", strings, closer, name, tool)
            forms.append(f"{opener(name, True)} {value}_text")
        if others := sorted({kind for one in options for kind in one.types or ()} - {"string"}):
            forms.append(
                f"{opener(name, False)} {value_json(options, others, root)} {literal(closer)}"
            )
        if forms:
            steps.append(f"(({' | '.join(forms)}) {after}){'' if name in needed else '?'}")
    return [f"{rule}: {' '.join(steps)}", *rules]


def raw_string(
    rule: str, options: Sequence[Alternative], closer: str, name: str, tool: Tool
) -> list[str]:
    """Rules for a string with no quotes or escapes, and the `closer` that ends it."""
    forms = " | ".join(f"({_string_terminal(one, name, tool)})" for one in options)
    return [f"{rule}[suffix={literal(closer)}]: {rule.upper()}", f"{rule.upper()}: {forms}"]


def _string_terminal(option: Alternative, name: str, tool: Tool) -> str:
    if option.choices is not None:
        return " | ".join(
            json.dumps(text, ensure_ascii=False) for text in option.choices if isinstance(text, str)
        )
    least, most = max(option.counts("minLength"), default=0), option.counts("maxLength")
    patterns = [f"(?s:.{{{least},{min(most, default='')}}})"]
    patterns += map(_searched, option.stated("pattern"))
    for kind in option.stated("format"):
        if str(kind) in _STRING_FORMATS:
            patterns.append(_STRING_FORMATS[kind])
        elif tool.strict:
            raise RequestError(
                f"the format {kind!r:.40} of {name!r:.80} cannot be enforced in this model's "
                f"calls; use a pattern, or one of {', '.join(_STRING_FORMATS)}"
            )
    return " & ".join(map(regex, patterns))


def _searched(pattern: Any) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and its classes are ASCII."""
    body = re.sub(r"\\(.)", lambda hit: _ASCII_CLASSES.get(hit[1], hit[0]), str(pattern))
    start = "" if body.startswith("^") else "(?s:.*)"
    end = "" if re.search(r"(?<!\\)\$$", body) else "(?s:.*)"
    return f"{start}({body}){end}"
