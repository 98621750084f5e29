"""Giving arguments that were written without quotes the types that the tool's schema asks for."""

import ast
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.text.schemas import TYPE_HINTS, TYPE_NAMES, Schema, as_list, branches, properties

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MAX_PYTHON_LITERAL = 20_000


@dataclass(frozen=True)
class ValueType:
    types: frozenset[str]  # empty where the schema does not say
    choices: tuple[str, ...]  # strings that it names in enum or const

    def convert(self, text: str) -> Any:
        """Text that fits no allowed type stays a string, for the tool to refuse."""
        if text in self.choices or (self.types == {"string"} and not self.choices):
            return text
        try:
            value = _parse(text.strip(), python_too=bool(self.types - {"string", "null"}))
        except ValueError:
            return text
        if isinstance(value, str):
            return value if value in self.choices else text
        if isinstance(value, float) and value.is_integer() and "integer" in self.types:
            return int(value)
        name = TYPE_NAMES[type(value)]
        fits = name in self.types or (name == "integer" and "number" in self.types)
        return value if fits or "string" not in self.types else text


def typed_values(values: Mapping[str, str], schema: Schema) -> dict[str, str]:
    """The JSON for arguments that were written without quotes, typed as the schema asks."""
    declared, typed = properties(schema), {}
    for key, text in values.items():
        wanted = value_type(declared.get(key, [schema.get("additionalProperties")]), schema)
        value = wanted.convert(text)
        typed[key] = json.dumps(value, ensure_ascii=False)
        with suppress(ValueError, RecursionError):  # keep the model's spelling, such as 0.00001
            if repr(json.loads(text)) == repr(value):
                typed[key] = text.strip()
    return typed


def value_type(schemas: list[Any], root: Schema) -> ValueType:
    types: set[str] = set()
    choices: list[str] = []
    for branch in branches({"anyOf": schemas}, root):
        declared = branch.get("type")
        types.update(n for n in as_list(declared) if isinstance(n, str))
        named = as_list(branch.get("enum")) + ([branch["const"]] if "const" in branch else [])
        types.update(TYPE_NAMES[type(value)] for value in named)
        choices.extend(value for value in named if isinstance(value, str))
        if declared is None:
            types.update(name for key, name in TYPE_HINTS.items() if key in branch)
        if branch.get("nullable") is True:
            types.add("null")
    return ValueType(frozenset(types), tuple(choices))


def load_json(text: str) -> Any:
    """Raises ValueError for anything that could not be sent on as JSON, such as NaN."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return value


def _parse(text: str, python_too: bool) -> Any:
    """Qwen3.5's template shows the model Python's spellings, so it writes them too."""
    with suppress(ValueError):
        return load_json(_PYTHON_WORDS.get(text, text))
    if python_too and text.startswith(("[", "{")) and len(text) <= _MAX_PYTHON_LITERAL:
        unreadable = suppress(SyntaxError, TypeError, MemoryError, RecursionError)
        with unreadable, warnings.catch_warnings(action="ignore"):
            return load_json(json.dumps(ast.literal_eval(text)))
    raise ValueError("neither JSON nor a Python literal")
