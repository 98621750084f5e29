"""Finding what llguidance cannot enforce in a schema, to name it or to leave it out."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from headrace.text.parsers.values import value_type
from headrace.text.schemas import TYPE_NAMES, Schema, as_list, properties, required
from headrace.text.tools import Tool

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_NEVER_AT_FAULT = ("type", "$ref", "required", "enum", "const", "description", "title", "default")
_LONGEST_TRIED = 4096  # characters, since this is outside the trial's process
_LIMITS = LLParserLimits(initial_lexer_fuel=50_000, max_grammar_size=20_000, verbose_errors=False)


class Relaxed:
    """A schema without the keywords that are beyond llguidance, and with `anyOf` for `oneOf`."""

    def __init__(self, schema: Schema) -> None:
        self.left_out: list[str] = []  # such as "pattern of user.email"
        self.unions: list[str] = []  # llguidance takes a oneOf only if it sees no overlap
        self._verdicts: dict[str, bool] = {}
        self.schema: Schema = self._relax(schema, ())

    def _relax(self, schema: Any, path: tuple[str, ...]) -> Any:
        if isinstance(schema, list):
            return [self._relax(one, path) for one in schema]
        if not isinstance(schema, Mapping):
            return schema
        kept: dict[str, Any] = {}
        place = ".".join(path) or "the whole value"
        for keyword, value in schema.items():
            if not self._is_enforced(keyword, value):
                self.left_out.append(f"{keyword} of {place}")
            elif keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
                kept[keyword] = {key: self._relax(one, (*path, key)) for key, one in value.items()}
            else:
                kept[keyword] = self._relax(value, path) if keyword in _SCHEMAS else value
        if "oneOf" in kept:
            self.unions.append(f"oneOf of {place}")
            union = {"anyOf": kept.pop("oneOf")}
            return {**kept, "allOf": [*as_list(kept.get("allOf")), union]}
        return kept

    def _is_enforced(self, keyword: str, value: Any) -> bool:
        """Tried alone, and without the schemas inside it."""
        if keyword == "patternProperties" and isinstance(value, Mapping):
            value = dict.fromkeys(value, True)
        elif keyword in (*_NAMED_SCHEMAS, *_SCHEMAS, *_NEVER_AT_FAULT):
            return True
        elif isinstance(value, Mapping | list):
            value = {}
        if (alone := json.dumps({keyword: value})) not in self._verdicts:
            self._verdicts[alone] = len(alone) <= _LONGEST_TRIED and not LLMatcher.validate_grammar(
                f"start: %json {alone}", limits=_LIMITS
            )
        return self._verdicts[alone]


def names_and_types(tool: Tool) -> Tool:
    """The last resort for a tool that is not strict."""
    root, simple = tool.parameters, {}
    for name, schemas in properties(root).items():
        types = sorted(value_type(schemas, root).types & set(TYPE_NAMES.values()))
        simple[name] = {"type": types} if types else {}
    return replace(tool, parameters={"properties": simple, "required": sorted(required(root))})
