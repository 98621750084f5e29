"""Giving the untyped values of XML tool calls the types that the tool's schema asks for."""

import ast
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]

_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MAX_PYTHON_LITERAL = 20_000


@dataclass(frozen=True)
class ValueType:
    types: frozenset[str]  # empty where the schema does not say
    choices: tuple[str, ...]  # strings that it names in enum or const

    @property
    def is_plain_text(self) -> bool:
        return self.types == {"string"} and not self.choices

    def convert(self, text: str) -> Any:
        """Text that fits no allowed type stays a string, for the tool to refuse."""
        if text in self.choices:
            return text
        try:
            value = _parse(text.strip(), python_too=bool(self.types - {"string", "null"}))
        except ValueError:
            return text
        if isinstance(value, str):
            return value if value in self.choices else text
        if isinstance(value, float) and value.is_integer() and "integer" in self.types:
            return int(value)
        name = _TYPE_NAMES[type(value)]
        fits = name in self.types or (name == "integer" and "number" in self.types)
        return value if fits or "string" not in self.types else text


def properties(schema: Schema) -> dict[str, list[Any]]:
    """Each parameter's schemas, including those behind references and unions."""
    found: dict[str, list[Any]] = {}
    for branch in branches(schema, schema):
        if isinstance(declared := branch.get("properties"), Mapping):
            for name, value in declared.items():
                found.setdefault(name, []).append(value)
    return found


def value_type(schemas: list[Any], root: Schema) -> ValueType:
    types: set[str] = set()
    choices: list[str] = []
    for branch in branches({"anyOf": schemas}, root):
        declared = branch.get("type")
        types.update(n for n in _as_list(declared) if isinstance(n, str))
        named = _as_list(branch.get("enum")) + ([branch["const"]] if "const" in branch else [])
        types.update(_TYPE_NAMES[type(value)] for value in named)
        choices.extend(value for value in named if isinstance(value, str))
        if declared is None:
            hints = {"properties": "object", "items": "array"}
            types.update(name for key, name in hints.items() if key in branch)
        if branch.get("nullable") is True:
            types.add("null")
    return ValueType(frozenset(types), tuple(choices))


def branches(
    schema: Any, root: Schema, combiners: tuple[str, ...] = ("anyOf", "oneOf", "allOf")
) -> Iterator[Schema]:
    """`schema` and all that it refers to or combines, each once, in order."""
    pending, seen = [schema], set()
    while pending:
        branch = pending.pop()
        if isinstance(branch, Mapping) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            pending.append(_resolve(branch.get("$ref"), root))
            for key in combiners:
                pending.extend(reversed(_as_list(branch.get(key))))


def _resolve(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, Mapping) else None
    return target


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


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
