"""Finding out what a chat template does, by rendering examples."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from headrace.errors import HeadraceError
from headrace.text.formats import all_formats
from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.templates.conversation import Message
from headrace.text.templates.sandbox import Template
from headrace.text.tools import Tool

PROBE = "headrace_probe"
QUESTION: Message = {"role": "user", "content": "?"}

_ANSWER: Message = {"role": "assistant", "content": PROBE}
_VALUE, _RESULT, _CALL_ID = "headrace_value", "headrace_result", "call00001"
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": ""}}}
_TOOLS = [Tool(PROBE, "", _PARAMETERS).declaration]
# For each effort: the names to prefer if a template spells them, and the one that all others know.
_EFFORTS = {
    "minimal": (("minimal",), "low"),
    "high": (("high", "xhigh"), "high"),
    "xhigh": (("xhigh", "max"), "high"),
    "max": (("max", "xhigh"), "high"),
}


class ProbedTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        """`variables` are the spellings that templates expect, such as `bos_token`."""
        self.source = source
        self._template = Template(source)
        self._variables = {"tools": None, "documents": None, **variables}

    def render(self, conversation: Sequence[Message], variables: Mapping[str, Any]) -> str:
        given = {"add_generation_prompt": True, **variables, "messages": conversation}
        return self._template.render(self._variables | given)

    def example(self, conversation: Sequence[Message], /, **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(conversation, variables)
        except HeadraceError:
            return ""

    def nearest_effort(self, wanted: str) -> str:
        """Each family has levels of its own, and some templates pass any word on to the model."""
        preferred, usual = _EFFORTS.get(wanted, ((), wanted))
        return next((one for one in preferred if re.search(f"['\"]{one}['\"]", self.source)), usual)

    @cached_property
    def has_system(self) -> bool:
        return PROBE in self.example([{"role": "system", "content": PROBE}, QUESTION])

    @cached_property
    def must_alternate(self) -> bool:
        return not self.example([QUESTION, _ANSWER, _ANSWER, QUESTION])

    @cached_property
    def lists_tools(self) -> bool:
        return PROBE in self.example([QUESTION], tools=_TOOLS)

    @property
    def writes_calls(self) -> bool:
        return _VALUE in self._history

    @property
    def writes_results(self) -> bool:
        return _RESULT in self._history

    @cached_property
    def format(self) -> ChatFormat | None:
        formats = all_formats().values()
        if not self.writes_calls:
            hinted = (
                one for one in formats if one.hints and all(h in self.source for h in one.hints)
            )
            return max(hinted, key=lambda one: len("".join(one.hints)), default=None)
        history = _squeezed(self._history)
        signed = (
            one for one in formats if _squeezed(one.signature).replace("NAME", PROBE) in history
        )
        return next(signed, None)

    @property
    def call_text(self) -> str:
        """How the template writes a call, with what surrounds it in the assistant's turn."""
        before, value, after = self._history.partition(_VALUE)
        return before.rpartition("?")[2] + after.partition(_RESULT)[0] if value else ""

    def after_replies(self) -> list[str]:
        """What follows a reply: when it is the last message, and when a question comes next."""
        texts = (
            self.example([QUESTION, _ANSWER], add_generation_prompt=False),
            self.example([QUESTION, _ANSWER, QUESTION]),
        )
        return [text.partition(PROBE)[2].lstrip() for text in texts]

    @cached_property
    def _history(self) -> str:
        function = {"name": PROBE, "arguments": {"at": _VALUE}}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": _RESULT, "tool_call_id": _CALL_ID, "name": PROBE}
        whole = self.example([QUESTION, calling, result], tools=_TOOLS)
        return whole or self.example([QUESTION, _ANSWER, result], tools=_TOOLS)


def _squeezed(text: str) -> str:
    return re.sub(r"\s+", "", text)
