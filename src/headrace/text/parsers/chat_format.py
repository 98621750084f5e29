"""All that is particular to one family's way of chatting."""

from collections.abc import Callable
from dataclasses import dataclass

from headrace.text.parsers.reasoning import THINK_TAGS, ReasoningParser
from headrace.text.parsers.tool_parser import ToolParser
from headrace.text.templates.conversation import Message


@dataclass(frozen=True)
class ChatFormat:
    name: str
    # A template has this format if it writes a call of NAME like this, white space aside.
    signature: str
    tools: ToolParser
    reasoning: ReasoningParser = THINK_TAGS
    # Or, for a template that writes no past call, if its source holds all of these.
    hints: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()  # control tokens that end a reply
    never_stops: tuple[str, ...] = ()  # whatever the model's files say
    thinking_switches: tuple[str, ...] = ("enable_thinking",)  # the template's variables
    # Rewrites a conversation into one that the family's templates accept and render whole.
    adapt: Callable[[list[Message]], list[Message]] = list

    @property
    def markers(self) -> tuple[str, ...]:
        """The text that the parsers look for. A control token within it is passed on to them."""
        return (*self.reasoning.markers, *self.tools.markers)
