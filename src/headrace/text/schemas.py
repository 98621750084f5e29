"""Reading JSON schemas: a tool's parameters, their types, and the forms that a value may take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from headrace.errors import RequestError

Schema = Mapping[str, Any]

TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
TYPE_HINTS = {"properties": "object", "items": "array"}
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_MOST_STEPS = 10_000


def required(root: Schema) -> set[str]:
    lists = (branch.get("required") for branch in branches(root, root, ("allOf",)))
    return {str(name) for names in lists if isinstance(names, list) for name in names}


def properties(schema: Schema) -> dict[str, list[Any]]:
    """Each parameter's schemas, including those behind references and unions."""
    found: dict[str, list[Any]] = {}
    for branch in branches(schema, schema):
        if isinstance(declared := branch.get("properties"), Mapping):
            for name, value in declared.items():
                found.setdefault(name, []).append(value)
    return found


@dataclass(frozen=True)
class Alternative:
    """One way to satisfy a schema: all of `parts`, none of which refers to or combines others."""

    parts: tuple[Schema, ...] = ()

    def stated(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, keyword: str) -> list[int]:
        return [
            int(n) for n in self.stated(keyword) if isinstance(n, int | float) and 0 <= n < 2**31
        ]

    @cached_property
    def choices(self) -> list[Any] | None:
        lists = [*map(as_list, self.stated("enum")), *([one] for one in self.stated("const"))]
        if not lists:
            return None
        return [value for value in lists[0] if all(value in other for other in lists[1:])]

    @cached_property
    def types(self) -> set[str] | None:
        """None where the schema does not say."""
        sets = [set(map(str, as_list(names))) for names in self.stated("type")]
        if self.choices is not None:
            sets.append({TYPE_NAMES[type(value)] for value in self.choices})
        if not sets:
            return {name for key, name in TYPE_HINTS.items() if self.stated(key)} or None
        return set.intersection(*(one | {"integer"} if "number" in one else one for one in sets))

    def allows(self, kind: str) -> bool:
        return self.types is None or kind in self.types

    @property
    def properties(self) -> dict[str, list[Any]]:
        return properties({"allOf": list(self.parts)})

    @property
    def required(self) -> set[str]:
        return required({"allOf": list(self.parts)})


def alternatives(schemas: Sequence[Any], root: Schema) -> list[Alternative]:
    """The ways to satisfy any one of `schemas`. With no schema, anything will do."""
    found = []
    pending: list[tuple[list[Any], tuple[Schema, ...]]] = [([one], ()) for one in schemas or [{}]]
    for steps, (unread, parts) in enumerate(pending):  # which grows meanwhile
        if steps > _MOST_STEPS:
            raise RequestError("the schema is too large or too deep; simplify it")
        if not unread:
            found.append(Alternative(parts))
            continue
        schema, *rest = unread
        if not isinstance(schema, Mapping):
            pending += [] if schema is False else [(rest, parts)]
            continue
        rest += [_resolve(schema["$ref"], root)] if "$ref" in schema else []
        rest += as_list(schema.get("allOf"))
        rest += [{"anyOf": schema["oneOf"]}] if "oneOf" in schema else []
        plain = {key: value for key, value in schema.items() if key not in _COMBINERS}
        parts += (plain,) if plain else ()
        pending += [([*rest, one], parts) for one in as_list(schema.get("anyOf"))] or [
            (rest, parts)
        ]
    return found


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
                pending.extend(reversed(as_list(branch.get(key))))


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


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
