"""From a conversation to the tokens of a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from headrace.errors import HeadraceError, RequestError
from headrace.text.formats.dialects import (
    CALL_OPEN,
    GRANITE_CALLS,
    THINK_CLOSE,
    THINK_OPEN,
    Dialect,
    describe_tools,
    write_calls,
)
from headrace.text.templates.conversation import Message, map_strings, normalize, paragraphs
from headrace.text.templates.sandbox import Template
from headrace.text.tokenizer.base import Tokenizer, any_of
from headrace.text.tools import Tool

_PROBE = "headrace-probe"
_QUESTION: Message = {"role": "user", "content": "?"}
_RESERVED = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    snapshots: tuple[int, ...] = ()  # lengths of the prefixes that later prompts will share
    opens_thinking: bool = False  # the reply starts inside <think>
    may_think: bool = False  # the model may open <think> itself
    starts_reply: bool = False


@dataclass(frozen=True)
class _ToolSupport:
    """What a template does with tools, found by rendering examples."""

    dialect: Dialect
    lists_tools: bool
    writes_calls: bool


class ChatFormat:
    """A model's chat template, with what the template leaves out or refuses made up for."""

    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, str]) -> None:
        """`variables` are the spellings that templates expect, such as `bos_token`."""
        self._template = Template(source)
        self._tokenizer = tokenizer
        self._variables = variables
        self.thinks = THINK_OPEN in source or THINK_CLOSE in source
        landmarks = tokenizer.controls.keys() - {THINK_OPEN, THINK_CLOSE}
        self._landmarks = any_of(landmarks)
        self._landmark_ids = {tokenizer.controls[name] for name in landmarks}

    @property
    def dialect(self) -> Dialect:
        return self._tool_support.dialect

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Tool] = (),
        thinking: bool | None = None,
        *,
        effort: str | None = None,
        continues: bool = False,
        options: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> ChatPrompt:
        """Messages and tools are in OpenAI's chat form, and `options` go to the template.

        With `continues`, the reply carries on from a final assistant message.
        """
        if reserved := [name for name in _RESERVED if name in (options or {})]:
            raise RequestError(f"{reserved[0]!r} cannot be set as a template option")
        conversation, declared, variables = map_strings(
            self._tokenizer.guard,
            [normalize(messages), [t.declaration for t in tools], options or {}],
        )
        begun = ""
        if continues and conversation[-1]["role"] == "assistant":
            begun, thinking = conversation.pop()["content"], False
        if isinstance(switch := variables.pop("enable_thinking", None), bool) and not begun:
            thinking = switch
        for name, value in (("enable_thinking", thinking), ("reasoning_effort", effort)):
            if value is not None and self._example([_QUESTION], **{name: value}):
                variables[name] = value
        if tools and self._tool_support.lists_tools:
            variables["tools"] = declared
        conversation = self._adapt(conversation, () if "tools" in variables else declared)

        text = self._render(conversation, variables)
        if thinking is False and text.rstrip().endswith(THINK_OPEN):
            text = f"{text.rstrip()}\n\n{THINK_CLOSE}\n\n"
        ending = text.rstrip()
        token_ids = self._tokenizer.encode_guarded(text + begun, limit)
        return ChatPrompt(
            token_ids,
            self._snapshots(conversation, variables, token_ids),
            opens_thinking=ending.endswith(THINK_OPEN),
            may_think=self.thinks and not ending.endswith(THINK_CLOSE) and not begun,
            starts_reply=not begun,
        )

    def _render(self, conversation: Sequence[Message], variables: Mapping[str, Any]) -> str:
        fixed = {"messages": conversation, "add_generation_prompt": True}
        return self._template.render({"tools": None, **self._variables, **variables, **fixed})

    def _example(self, conversation: Sequence[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(conversation, variables)
        except HeadraceError:
            return ""

    @cached_property
    def _has_system(self) -> bool:
        return _PROBE in self._example([{"role": "system", "content": _PROBE}, _QUESTION])

    @cached_property
    def _tool_support(self) -> _ToolSupport:
        parameters = {"type": "object", "properties": {}}
        function = {"name": _PROBE, "description": "", "parameters": parameters}
        listed = self._example([_QUESTION], tools=[{"type": "function", "function": function}])
        call = {"id": "call_0001", "function": {"name": _PROBE, "arguments": {}}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        history = self._example([_QUESTION, calling, {"role": "tool", "content": ""}])
        if f"<function={_PROBE}" in history and CALL_OPEN in history:
            return _ToolSupport(Dialect.XML, _PROBE in listed, writes_calls=True)
        if _PROBE in listed and GRANITE_CALLS in self._template.source:
            return _ToolSupport(Dialect.GRANITE, lists_tools=True, writes_calls=_PROBE in history)
        native = _PROBE in listed and CALL_OPEN in listed
        return _ToolSupport(Dialect.JSON, native, native and _PROBE in history)

    def _adapt(
        self, conversation: list[Message], unlisted_tools: Sequence[Mapping[str, Any]]
    ) -> list[Message]:
        """Move into the messages' text whatever this template has no place for."""
        system = conversation.pop(0)["content"] if conversation[0]["role"] == "system" else None
        if unlisted_tools:
            system = paragraphs(system or "", describe_tools(unlisted_tools))
        if system is not None and self._has_system:
            conversation.insert(0, {"role": "system", "content": system})
        elif system:
            conversation[0]["content"] = paragraphs(system, conversation[0]["content"])
        for message in conversation:
            if "tool_calls" in message and not self._tool_support.writes_calls:
                calls = write_calls(self.dialect, message.pop("tool_calls"))
                message["content"] = paragraphs(message["content"], calls)
            elif message["role"] == "tool" and not self._tool_support.lists_tools:
                result = f"<tool_response>\n{message['content']}\n</tool_response>"
                message.update(role="user", content=result)
        return conversation

    def _snapshots(
        self, conversation: list[Message], variables: Mapping[str, Any], token_ids: list[int]
    ) -> tuple[int, ...]:
        """Where later prompts are likely to part from this one.

        That is at the first question (a new conversation), at the last question (an edit), at the
        answer to it (whose reasoning the next question removes) and at the reply to come. Each
        lies just after a control token, where tokens cannot merge with whatever follows.
        """
        ends = [index + 1 for index, token in enumerate(token_ids) if token in self._landmark_ids]
        questions = [index for index, turn in enumerate(conversation) if turn["role"] == "user"]
        counts = {len(ends)}
        for index in {questions[0], questions[-1]}:
            asked = [*conversation[:index], {"role": "user", "content": _PROBE}]
            text = self._example(asked, **variables)
            counts.add(len(self._landmarks.findall(text, 0, max(text.rfind(_PROBE), 0))))
            if index == questions[-1]:
                counts.add(len(self._landmarks.findall(text)))
        positions = {ends[count - 1] for count in counts if 0 < count <= len(ends)}
        return tuple(sorted(positions - {len(token_ids)}))
