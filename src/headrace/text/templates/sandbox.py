"""Running a chat template, which is a stranger's program, within bounds.

Jinja's sandbox keeps Python objects out of reach but limits neither time nor memory. Here every
loop step and computed value is paid for from a budget in proportion to the input, and operations
that can multiply a value's size pay beforehand.
"""

import json
import re
import time
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from headrace.errors import ModelError, RequestError
from headrace.text.templates.early_exits import add_early_exits

_MAX_SOURCE = 256 * 1024
_STEP = 64  # the price of a loop step or an object, in characters
_BASE_BUDGET = 2_000_000
_BUDGET_PER_INPUT = 200
_SECONDS_PER_BUDGET = 5e-7
_STEPS_A_LOOK = 16  # at the clock, which costs a system call
_MAX_INTEGER = 2**64

_FILTERS = (
    *("abs", "capitalize", "count", "d", "default", "dictsort", "e", "escape", "first", "float"),
    *("int", "items", "last", "length", "list", "lower", "map", "max", "min", "reject", "safe"),
    *("rejectattr", "reverse", "select", "selectattr", "sort", "string", "title", "trim"),
    *("unique", "upper", "truncate", "wordcount", "groupby", "striptags", "urlencode"),
    *("forceescape", "filesizeformat"),
)
# These pad or repeat, to a size that an argument gives.
_PADDING_FILTERS = ("batch", "center", "slice")
_PADDING_METHODS = ("center", "ljust", "rjust", "zfill")
_STRING_METHODS = {
    *("capitalize", "count", "endswith", "find", "format", "index", "isdigit", "isspace", "join"),
    *("lower", "lstrip", "partition", "removeprefix", "removesuffix", "replace", "rfind", "rsplit"),
    *("rpartition", "rstrip", "split", "splitlines", "startswith", "strip", "title", "upper"),
    *("casefold", "isalnum", "isalpha", "islower", "isnumeric", "isupper", "rindex", "swapcase"),
    *_PADDING_METHODS,
}
_WIDE_FORMAT = re.compile(r"\d{4}|%[^a-z%]*\*|\{[^}]*\{")
_COLLECTIONS = (list, tuple, set, ItemsView, KeysView, ValuesView)
_COMPUTED = (nodes.Filter, nodes.Call, nodes.List, nodes.Tuple, nodes.Dict)


class _Budget:
    def __init__(self, amount: int) -> None:
        self.left = amount
        self._steps = 0
        self._deadline = time.thread_time() + amount * _SECONDS_PER_BUDGET

    def pay(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            raise OverflowError("it needs too much time or memory")

    def step(self) -> None:
        self._steps += 1
        late = self._steps % _STEPS_A_LOOK == 0 and time.thread_time() > self._deadline
        self.pay(self.left + 1 if late else _STEP)

    def pay_for(self, value: Any) -> None:
        """Shared parts count each time they occur, as they would when printed."""
        if isinstance(value, str):
            self.pay(_STEP + len(value))
            return
        if isinstance(value, int) and abs(value) > _MAX_INTEGER:
            raise OverflowError("it computes a huge number")
        pending = [value]
        while pending:
            item = pending.pop()
            if isinstance(item, str):
                self.pay(_STEP + len(item))
                continue
            self.pay(_STEP)
            if isinstance(item, dict):
                pending += (*item, *item.values())
            elif isinstance(item, _COLLECTIONS):
                pending += item


# Jinja hands no context to several of the hooks below.
_budget: ContextVar[_Budget] = ContextVar("template_budget")


def _size(value: Any) -> int:
    allowance = _budget.get(None)
    budget = _Budget(start := allowance.left if allowance else 2**62)
    budget.pay_for(value)
    return start - budget.left


def _prepay(name: str, subject: Any, arguments: list[Any]) -> None:
    """Pay for the most that a size-multiplying filter or method could return."""
    if name == "format" and _WIDE_FORMAT.search(str(subject)):
        raise OverflowError("it formats a very wide field")
    text = subject if isinstance(subject, str) else str(subject)
    widest = max((item if isinstance(item, int) else _size(item) for item in arguments), default=0)
    if name == "replace":
        places = min((text.count(item) for item in arguments[:1] if item), default=len(text) + 1)
    elif name == "format":
        places = text.count("{") + text.count("%")
    elif name == "wordwrap":
        places = len(text)
    elif name in _PADDING_FILTERS:
        places = _STEP
    else:
        places = text.count("\n") + 1
    _budget.get().pay(places * max(widest, 0))


def _prepaid(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def filter_(subject: Any, *args: Any, **kwargs: Any) -> Any:
        _prepay(name, subject, [*args, *(kwargs[key] for key in sorted(kwargs, reverse=True))])
        return function(subject, *args, **kwargs)

    return filter_


def _eager(function: Callable[..., Iterable[Any]]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _paid(list(function(*args, **kwargs)))


def _replace(text: Any, old: Any, new: Any, count: int = -1) -> str:
    return str(text).replace(str(old), str(new), count)


def _join(items: Iterable[Any], d: Any = "", attribute: str | None = None) -> str:
    pieces = [str(item[attribute] if attribute else item) for item in items]
    _budget.get().pay(len(pieces) * len(str(d)))
    return str(d).join(pieces)


def _round(value: float, precision: int = 0, method: Any = "common") -> float:
    if abs(precision) > 64:
        raise OverflowError("it computes a huge number")
    return jinja2.filters.do_round(value, precision, method)


def _sum(items: Iterable[Any], attribute: str | None = None, start: Any = 0) -> Any:
    for item in items:  # a sum of lists copies them at each step
        start = _paid(start + (item[attribute] if attribute else item))
    return start


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """As transformers defines it: no HTML escapes, and keys in their order."""
    if not (indent is None or 0 <= indent <= 16) or _size(options.get("separators")) > 4 * _STEP:
        raise OverflowError("it pads JSON too widely")
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=options.get("separators"),
        sort_keys=options.get("sort_keys", False),
    )


def _now(pattern: str) -> str:
    _prepay("format", pattern, [1000])
    return datetime.now().strftime(pattern)


def _raise_exception(message: str) -> NoReturn:
    raise RequestError(f"the model's chat template refuses this conversation: {message}")


def _paid(value: Any) -> Any:
    _budget.get().pay_for(value)
    return value


def _sliced(value: Any) -> Any:
    """A slice shares its items, and templates take one for each message."""
    _budget.get().pay(_STEP + len(value) * (1 if isinstance(value, str) else 8))
    return value


def _stepped(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


class _Meter(NodeTransformer):
    """Rewrites a parsed template so that it pays as it goes."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = _through("_stepped", node.iter)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("_sliced", node)
        elif isinstance(node, nodes.Concat | nodes.Output):
            node.nodes = [_through("_paid", part) for part in node.nodes]
        elif isinstance(node, _COMPUTED) and getattr(node, "ctx", "load") == "load":
            return _through("_paid", node)
        return node


def _through(name: str, value: nodes.Node) -> nodes.Expr:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=["jinja2.ext.loopcontrols"],
        )
        builtin = self.filters
        self.filters = {name: builtin[name] for name in _FILTERS}
        self.filters.update(
            {name: _prepaid(name, builtin[name]) for name in ("format", "indent")},
            batch=_prepaid("batch", _eager(builtin["batch"])),
            slice=_prepaid("slice", _eager(jinja2.filters.sync_do_slice)),
            center=_prepaid("center", builtin["center"]),
            wordwrap=_prepaid("wordwrap", partial(builtin["wordwrap"], self)),
            round=_round,
            sum=_sum,
            replace=_prepaid("replace", _replace),
            join=_join,
            tojson=_to_json,
            # Taking the context stops Jinja from evaluating these while it compiles.
            _paid=jinja2.pass_context(lambda _, value: _paid(value)),
            _sliced=jinja2.pass_context(lambda _, value: _sliced(value)),
            _stepped=jinja2.pass_context(lambda _, items: _stepped(items)),
        )
        self.globals = {name: self.globals[name] for name in ("range", "dict")} | {
            "namespace": _Namespace,
            "raise_exception": _raise_exception,
            "strftime_now": _now,
        }

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is _Namespace:  # the inner loops of long conversations read little else
            return not attr.startswith("_")
        if isinstance(obj, str):
            return attr in _STRING_METHODS
        return not isinstance(obj, int | float) and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        safe = super().wrap_str_format(value)
        if safe is None or value.__name__ != "format":
            return None
        prepaid = _prepaid("format", lambda _, *args, **kwargs: safe(*args, **kwargs))
        return lambda *args, **kwargs: str(prepaid(value.__self__, *args, **kwargs))

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        _budget.get().step()
        owner = getattr(__obj, "__self__", None)
        if isinstance(owner, str) and __obj.__name__ == "join":
            return _join(args[0], owner)
        if isinstance(owner, str) and __obj.__name__ in ("replace", *_PADDING_METHODS):
            _prepay(__obj.__name__, owner, list(args))
        return super().call(__context, __obj, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and (abs(left) > _MAX_INTEGER or abs(right) > 64):
            raise OverflowError("it computes a huge number")
        if operator == "%" and isinstance(left, str):
            _prepay("format", left, [right])
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                    _budget.get().pay(_size(repeated) * max(times, 0))
        return _paid(super().call_binop(context, operator, left, right))


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # printing its contents would escape the budget


class Template:
    def __init__(self, source: str) -> None:
        environment = _Environment()
        # These tags only mark text for training.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
        try:
            if len(source) > _MAX_SOURCE:
                raise OverflowError("it is too long")
            tree = _Meter().visit(add_early_exits(environment.parse(source)))
            self._compiled = environment.from_string(tree.set_environment(environment))
        except Exception as error:
            raise _unusable(error) from None

    def render(self, variables: Mapping[str, Any]) -> str:
        reset = _budget.set(_Budget(_BASE_BUDGET + _BUDGET_PER_INPUT * _size(dict(variables))))
        try:
            return self._compiled.render(variables)
        except RequestError:
            raise
        except Exception as error:  # a template can raise anything that Python's operators do
            raise _unusable(error) from None
        finally:
            _budget.reset(reset)


def _unusable(error: Exception) -> ModelError:
    cause = " ".join(str(error).split())[:200] or type(error).__name__
    return ModelError(f"the model's chat template failed ({cause}); send a raw prompt instead")
