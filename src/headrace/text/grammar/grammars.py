"""Whole grammars, for structured output and for tool calls."""

import json
from collections.abc import Sequence

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from headrace.errors import RequestError
from headrace.text.grammar.lark import literal, regex, schema_json
from headrace.text.parsers.tool_parser import ToolParser
from headrace.text.reply.options import OutputFormat
from headrace.text.tools import Tool


def output_grammar(output: OutputFormat) -> str:
    """In Lark's syntax, like every grammar here."""
    if output.kind == "json_schema":
        return f"start: {schema_json(output.source)}\n"
    if output.kind == "choice":
        if not output.source:
            raise RequestError("the list of choices is empty; give at least one")
        # As one terminal, since the parser would have to follow each choice by itself.
        choices = (json.dumps(choice, ensure_ascii=False) for choice in output.source)
        return f"start: CHOICE\nCHOICE: {' | '.join(choices)}\n"
    if output.kind == "regex":
        pattern = output.source.encode(errors="replace").decode()
        return f"start: /{regex_to_lark(pattern, 'd')}/"  # \d is 0 to 9, not any script's digits
    try:
        return any_to_lark(output.source)
    except Exception as error:  # its parser raises plain Exceptions
        raise RequestError(f"the grammar cannot be read: {error}") from None


def calls_grammar(parser: ToolParser, tools: Sequence[Tool], single: bool) -> str:
    return "\n".join(["start: calls", *parser.rules(tools, single), ""])


def no_calls_grammar(parser: ToolParser) -> str:
    """Any text in which no call begins."""
    rest = regex("(?s:.*)")
    banned = [f"{rest} {literal(opener)} {rest}" for opener in parser.openers]
    banned += [rf"/\s*/ {literal(opener)} {rest}" for opener in parser.leading]
    return f"start: TEXT\nTEXT: {rest} & ~CALL\nCALL: {' | '.join(banned)}\n"


def either(grammars: Sequence[tuple[str, str]]) -> str:
    """Any one of several grammars, each after the text that is paired with it."""
    if len(grammars) == 1 and not grammars[0][0]:
        return grammars[0][1]
    starts, named = [], []
    for index, (opener, grammar) in enumerate(grammars):
        starts.append(f"{literal(opener)} @choice{index}")
        named.append({"name": f"choice{index}", "lark_grammar": grammar})
    return json.dumps({"grammars": [{"lark_grammar": f"start: {' | '.join(starts)}"}, *named]})
