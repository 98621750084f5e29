"""Writing llguidance grammars for structured output and for tool calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from headrace.errors import RequestError
from headrace.text.formats.arguments import Schema, branches, properties, value_type
from headrace.text.formats.dialects import CALL_CLOSE, Dialect
from headrace.text.reply.options import OutputFormat
from headrace.text.tools import Tool

# Bounded white space, or a small model may never leave it. Pretty-printing still fits.
_SPACING = {
    "whitespace_flexible": False,
    "item_separator": r",( |\n[ \t]{0,32})?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}
_PARAMETER_END = json.dumps("\n</parameter>\n")
_JSON_TYPES = {"string", "integer", "number", "boolean", "null", "array", "object"}


def output_grammar(output: OutputFormat) -> str:
    """In Lark's syntax, like every grammar here."""
    if output.kind == "json_schema":
        return f"start: {_json(output.source)}\n"
    if output.kind == "choice":
        if not output.source:
            raise RequestError("the list of choices is empty; give at least one")
        return f"start: {' | '.join(map(_literal, output.source))}\n"
    if output.kind == "regex":
        pattern = output.source.encode(errors="replace").decode()
        (grammar,) = json.loads(LLMatcher.grammar_from_regex(pattern))["grammars"]
        return str(grammar["lark_grammar"])
    try:
        return any_to_lark(output.source)
    except Exception as error:  # its parser raises plain Exceptions
        raise RequestError(f"the grammar cannot be read: {error}") from None


def calls_grammar(tools: Sequence[Tool], dialect: Dialect, single: bool, opened: bool) -> str:
    """One or more calls. If `opened`, the first one's opening tag has been written."""
    opener = json.dumps(dialect.opener)
    first = "" if opened else opener
    if dialect is Dialect.GRANITE:
        start = f'{first} "[" call {"" if single else _more(", ", "call")} "]"'
    else:
        framed = f'"\\n" call "\\n{CALL_CLOSE}"'
        start = f"{first} {framed} {'' if single else _more(chr(10), f'{opener} {framed}')}"
    rules = [f"start: {start}", f"call: {' | '.join(f'tool{i}' for i in range(len(tools)))}"]
    for index, tool in enumerate(tools):
        rules += (_xml_call if dialect is Dialect.XML else _json_call)(f"tool{index}", tool)
    return "\n".join(rules) + "\n"


def either(grammars: Sequence[str]) -> str:
    if len(grammars) == 1:
        return grammars[0]
    names = [f"choice{index}" for index in range(len(grammars))]
    start = {"lark_grammar": "start: " + " | ".join(f"@{name}" for name in names)}
    named = [{"name": n, "lark_grammar": text} for n, text in zip(names, grammars, strict=True)]
    return json.dumps({"grammars": [start, *named]})


def _more(separator: str, rule: str) -> str:
    return f"({json.dumps(separator)} {rule})*"


def _json(schema: Any, lenient: bool = False) -> str:
    settings = {"x-guidance": _SPACING | {"lenient": lenient}}
    return "%json " + json.dumps({**schema, **settings})


def loosened(tool: Tool) -> Tool:
    """For when llguidance cannot enforce a schema: only the parameters' names and types."""
    if tool.strict:
        return tool
    root, simple = tool.parameters, {}
    for name, schemas in properties(root).items():
        types = sorted(value_type(schemas, root).types & _JSON_TYPES)
        simple[name] = {"type": types} if types else {}
    return replace(tool, parameters={"properties": simple, "required": sorted(_required(root))})


def _json_call(rule: str, tool: Tool) -> list[str]:
    head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": '
    arguments = _json({"type": "object", **tool.parameters}, lenient=not tool.strict)
    return [f'{rule}: {_literal(head)} {arguments} "}}"']


def _xml_call(rule: str, tool: Tool) -> list[str]:
    """Parameters come in the schema's order."""
    root = tool.parameters
    required = _required(root)
    steps, rules = [_literal(f"<function={tool.name}>\n")], []
    for index, (name, schemas) in enumerate(properties(root).items()):
        value = f"{rule}_{index}"
        rules += _xml_value(value, schemas, tool)
        optional = "" if name in required else "?"
        steps.append(f"({_literal(f'<parameter={name}>{chr(10)}')} {value}){optional}")
    return [f'{rule}: {" ".join(steps)} "</function>"', *rules]


def _required(root: Schema) -> set[str]:
    lists = (branch.get("required") for branch in branches(root, root, ("allOf",)))
    return {str(name) for names in lists if isinstance(names, list) for name in names}


def _xml_value(rule: str, schemas: list[Any], tool: Tool) -> list[str]:
    """Strings are written raw, and anything else as JSON."""
    root = tool.parameters
    wanted = value_type(schemas, root)
    options, rules = [f"{_literal(text)} {_PARAMETER_END}" for text in wanted.choices], []
    if not wanted.types or ("string" in wanted.types and not wanted.choices):
        limits = schemas[0] if len(schemas) == 1 and isinstance(schemas[0], Mapping) else {}
        rules.append(f"{rule}_text[suffix={_PARAMETER_END}]: {_text_pattern(limits)}")
        options.append(f"{rule}_text")
    if others := sorted(wanted.types - {"string"}):
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
        schema = shared | {"type": others, "anyOf": schemas}
        options.append(f"{_json(schema, lenient=not tool.strict)} {_PARAMETER_END}")
    return [f"{rule}: {' | '.join(options)}", *rules]


def _text_pattern(schema: Schema) -> str:
    least, most = schema.get("minLength"), schema.get("maxLength")
    bounds = [str(bound) if isinstance(bound, int) else "" for bound in (least or 0, most)]
    return f"/(?s:.{{{bounds[0] or 0},{bounds[1]}}})/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
