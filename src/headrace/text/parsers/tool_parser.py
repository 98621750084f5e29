"""How one format spells tool calls: reading them, and the grammar that produces them."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from headrace.text.grammar.lark import literal
from headrace.text.parsers.scanner import Reading, Scanner
from headrace.text.schemas import Schema
from headrace.text.tools import Tool

_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


@dataclass
class Call:
    """As much of one as has been read."""

    name: str = ""
    arguments: str = "{}"  # JSON


@dataclass(frozen=True)
class Frame:
    """What surrounds calls: `opening`, each call within `before` and `after`, and `closing`.

    A grammar demands all of it. Reading takes each tag if it is there, and skips white space.
    """

    opening: str = ""
    before: str = ""
    after: str = ""
    separator: str | None = ""  # None: a reply has one call at most
    closing: str = ""

    def around(self, calls: Sequence[str]) -> str:
        framed = (f"{self.before}{call}{self.after}" for call in calls)
        return f"{self.opening}{(self.separator or '').join(framed)}{self.closing}"


def tags(text: str) -> list[str]:
    return _TAG.findall(text)


@dataclass(frozen=True, kw_only=True)
class ToolParser(ABC):
    frame: Frame
    # Other openings that models slip into, each with the proper text that it stands for.
    slips: Mapping[str, str] = field(default_factory=dict)
    # The same, for openings that are so plain that they count only at the start of an answer.
    leading: Mapping[str, str] = field(default_factory=dict)
    inner_markers: tuple[str, ...] = ()  # those inside a call

    @abstractmethod
    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        """Fill in `call` from the text of one, less its frame. Whether it was well formed."""

    @abstractmethod
    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        """Lark rules for one call of `tool`, less its frame. Their names begin with `rule`."""

    def write_call(self, name: str, arguments: str) -> str:
        """Only for formats with templates that list no tools, or leave past calls out."""
        raise NotImplementedError

    @cached_property
    def openers(self) -> dict[str, str]:
        """What starts calls anywhere in an answer, and the proper text for each."""
        first = tags(self.frame.opening + self.frame.before)[:1]
        return {**{tag: tag for tag in first}, **self.slips}

    @cached_property
    def announcements(self) -> list[str]:
        """The openers that are whole tags, and so leave no doubt that a call was meant."""
        return [opener for opener in self.openers if tags(opener) == [opener]]

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.frame.around([""]), *self.slips, *self.inner_markers)

    def rules(self, tools: Sequence[Tool], single: bool) -> list[str]:
        """Lark rules, of which `calls` is the first."""
        frame = self.frame
        # Versions of a format differ in whether a line break parts calls.
        separator = literal((frame.separator or "").strip("\n")) or r'"\n"?'
        more = "" if single or frame.separator is None else f"({separator} framed)*"
        rules = [
            f"calls: {literal(frame.opening)} framed {more} {literal(frame.closing)}",
            f"framed: {literal(frame.before)} call {literal(frame.after)}",
            f"call: {' | '.join(f'tool{index}' for index in range(len(tools)))}",
        ]
        for index, tool in enumerate(tools):
            rules += self.call_rules(f"tool{index}", tool)
        return rules

    def describe(self, declarations: Sequence[Mapping[str, object]]) -> str:
        """Instructions, for a template that has no place for tools."""
        listing = "\n".join(json.dumps(one["function"], ensure_ascii=False) for one in declarations)
        example = self.frame.around([self.write_call("the tool's name", "{...}")])
        return (
            f"You can use these tools:\n<tools>\n{listing}\n</tools>\nTo use one, write:\n{example}"
        )
