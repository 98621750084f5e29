"""Harmony, of gpt-oss. A reply is several messages, each with a header that names its channel.

<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Blue.
<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"at": "sky"}
"""

import re
from collections.abc import Mapping

from headrace.text.grammar.lark import arguments_json, literal
from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import read_json
from headrace.text.parsers.reader import Reader
from headrace.text.parsers.reasoning import ReasoningParser
from headrace.text.parsers.scanner import Markers, Reading, Scanner
from headrace.text.parsers.tool_parser import Call, Frame, ToolParser
from headrace.text.schemas import Schema
from headrace.text.templates.conversation import Message, one_call_a_turn, words_as_reasoning
from headrace.text.tools import Tool

_START, _CHANNEL, _MESSAGE, _END = "<|start|>assistant", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_COMMENTARY = f"{_CHANNEL}commentary"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_HEADER_END, _MESSAGE_END = Markers(_MESSAGE), Markers(_END)


class Channels(ReasoningParser):
    def read(self, reply: Reader, may_think: bool) -> Reading[None]:
        scanner, spoke, thought = reply.scanner, False, False
        header = self.opener if reply.thinking else self.answer_opener if reply.continues else None
        while not reply.done and not (yield from scanner.at_end()):
            header = header or (yield from _header(scanner))
            if _RECIPIENT.search(header):
                scanner.put_back(header)
                yield from reply.read_calls(header)
                yield from scanner.until(_MESSAGE_END, reply.content)
            elif header and not header.endswith(_MESSAGE):  # the reply ended inside it
                reply.content("" if reply.cut_short else header.removeprefix(_START))
            elif f"{_CHANNEL}analysis" in header:
                reply.thinking = True
                reply.reason("\n\n" if thought else "")
                yield from scanner.until(_MESSAGE_END, reply.reason)
                reply.thinking, thought = False, True
            else:
                reply.content("\n\n" if spoke and header else "")
                yield from scanner.until(_MESSAGE_END, reply.content)
                spoke = True
            header = None

    def switched_off(self, prompt: str) -> str:
        return f"{prompt}{self.opener}{self.closer}"

    def is_off(self, prompt: str) -> bool:
        return prompt.endswith(self.opener + self.closer)

    def recalled(self, message: Message) -> Message:
        return message | {"thinking": message["reasoning_content"]}


def _header(scanner: Scanner) -> Reading[str]:
    """Empty if the model writes none."""
    yield from scanner.span()
    pieces: list[str] = []
    if (yield from scanner.sees(_START, _CHANNEL, _CONSTRAIN, _MESSAGE, "to=")):
        pieces.append((yield from scanner.until(_HEADER_END, pieces.append)) or "")
    return "".join(pieces)


class AddressedCalls(ToolParser):
    """The recipient comes before or after the channel."""

    def read_call(
        self, scanner: Scanner, call: Call, schemas: Mapping[str, Schema]
    ) -> Reading[bool]:
        if not (recipient := _RECIPIENT.search((yield from _header(scanner)))):
            return False
        call.name = recipient[1]
        call.arguments = yield from read_json(scanner)
        return True

    def call_rules(self, rule: str, tool: Tool) -> list[str]:
        to = f" to=functions.{tool.name}"
        address = f"({literal(_COMMENTARY + to)} | {literal(to + _COMMENTARY)})"
        kind = f'(" "? {literal(_CONSTRAIN)} " "? "json" | " json")?'
        return [f"{rule}: {address} {kind} {literal(_MESSAGE)} {arguments_json(tool)}"]


def _adapt(conversation: list[Message]) -> list[Message]:
    """The template refuses a call that has both words and reasoning."""
    return [words_as_reasoning(message) for message in one_call_a_turn(conversation)]


FORMATS = [
    ChatFormat(
        "harmony",
        signature=f"to=functions.NAME{_COMMENTARY}",
        tools=AddressedCalls(
            frame=Frame(separator=None),
            slips={
                f"{_COMMENTARY} to=": f"{_COMMENTARY} to=",
                f"{_CHANNEL}analysis to=": f"{_COMMENTARY} to=",
                f"{_START} to=": " to=",
            },
            leading={"to=": " to="},
            inner_markers=(_CONSTRAIN,),
        ),
        reasoning=Channels(
            opener=f"{_CHANNEL}analysis{_MESSAGE}",
            closer=f"{_END}{_START}",
            answer_opener=f"{_CHANNEL}final{_MESSAGE}",
        ),
        stops=("<|return|>", "<|call|>"),
        never_stops=(_END,),
        adapt=_adapt,
    )
]
