"""From a conversation to the tokens of a prompt."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from headrace.checkpoint.modelfile import Modelfile
from headrace.errors import RequestError
from headrace.text.formats.hermes import HERMES, written_result
from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.templates.conversation import (
    Message,
    alternating,
    map_strings,
    normalize,
    paragraphs,
)
from headrace.text.templates.images import ImageMarks
from headrace.text.templates.probing import PROBE, QUESTION, ProbedTemplate
from headrace.text.tokenizer.base import Tokenizer, any_of
from headrace.text.tools import Tool
from headrace.vision.images import PlacedImage

_RESERVED = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class ChatPrompt:
    token_ids: list[int]
    snapshots: tuple[int, ...] = ()  # lengths of the prefixes that later prompts will share
    opens_thinking: bool = False  # the reply starts inside its reasoning
    may_think: bool = False  # the model may open its reasoning itself
    starts_reply: bool = False  # and does not carry on a text
    format: ChatFormat = HERMES
    markers: tuple[str, ...] = HERMES.markers  # text whose control tokens the reply shows
    images: tuple[PlacedImage, ...] = ()


def _opened(messages: Sequence[Mapping[str, Any]], modelfile: Modelfile) -> list[Mapping[str, Any]]:
    """The chat's own system message replaces the Modelfile's."""
    own = [*takewhile(_is_system, messages)]
    usual = [{"role": "system", "content": modelfile.system}] if modelfile.system else []
    return [*(own or usual), *modelfile.messages, *messages[len(own) :]]


def _is_system(message: object) -> bool:
    return isinstance(message, Mapping) and message.get("role") in ("system", "developer")


class ChatTemplate:
    """A model's chat template, with what the template leaves out or refuses made up for."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        variables: Mapping[str, Any],
        for_tools: "ChatTemplate | None" = None,
        modelfile: Modelfile | None = None,
    ) -> None:
        """Some models have a second template, `for_tools`."""
        self._template = ProbedTemplate(source, variables)
        self._tokenizer = tokenizer
        self._modelfile = modelfile or Modelfile()
        self.for_tools = for_tools or self
        self.format = self._template.format or HERMES
        reasoning = self.format.reasoning
        self.thinks = reasoning.opener in source or reasoning.closer in source
        # Templates drop past reasoning, so later prompts do not share its tags.
        tags = (reasoning.opener, reasoning.closer)
        landmarks = {
            name for name in tokenizer.controls if not any(t.startswith(name) for t in tags)
        }
        self._landmarks = any_of(landmarks)
        self._landmark_ids = {tokenizer.controls[name] for name in landmarks}

    @property
    def has_unknown_calls(self) -> bool:
        template = self._template
        return template.format is None and (template.writes_calls or template.lists_tools)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The format's, and the control token with which the template closes a reply."""
        names, controls = set(self.format.stops), self._tokenizer.controls
        for text in self._template.after_replies():
            # A word straight after the token shows that it only begins a longer tag.
            if (closer := self._landmarks.match(text)) and not text[closer.end() :][:1].isalpha():
                names.add(closer[0])
                break
        return frozenset(controls[name] for name in names if name in controls)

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
        """Messages are in OpenAI's chat form, where a part may be an `Image`. `options` go to the
        template.

        With `continues`, the reply carries on from a final assistant message.
        """
        if tools and self.for_tools is not self:
            return self.for_tools.prompt(
                messages, tools, thinking, effort=effort, continues=continues, options=options,
                limit=limit,
            )  # fmt: skip
        if reserved := [name for name in _RESERVED if name in (options or {})]:
            raise RequestError(f"{reserved[0]!r} cannot be set as a template option")
        reasoning, guard = self.format.reasoning, self._tokenizer.guard
        marks = ImageMarks()
        messages = [*map(marks.marked, messages)]
        messages = messages and _opened(messages, self._modelfile)
        conversation = normalize(messages, tools, (reasoning.opener, reasoning.closer))
        declared = [tool.declaration for tool in tools if not tool.deferred]
        conversation, declared, variables = map_strings(
            guard, [conversation, declared, options or {}]
        )
        for name in self.format.thinking_switches:
            if isinstance(switch := variables.pop(name, None), bool):
                thinking = switch
        begun = ""
        if continues and conversation[-1]["role"] == "assistant":
            begun, thinking = conversation.pop()["content"], False
        settings: dict[str, Any] = dict.fromkeys(self.format.thinking_switches, thinking)
        settings["reasoning_effort"] = effort and guard(self._template.nearest_effort(effort))
        for name, value in settings.items():
            if value is not None and self._template.example([QUESTION], **{name: value}):
                variables[name] = value
        if declared and self._template.format and self._template.lists_tools:
            variables["tools"], declared = declared, []
        conversation = self._adapt(conversation, declared)

        rendered = self._template.render(conversation, variables)
        text = reasoning.switched_off(rendered) if thinking is False else rendered
        ending = text.rstrip()
        text += reasoning.answer_opener + begun if begun else ""
        token_ids = self._tokenizer.encode_guarded(marks.spelt(text), limit)
        snapshots = self._snapshots(
            marks.spelt_in(conversation), variables, marks.spelt(rendered), token_ids
        )
        controls = self._tokenizer.controls
        token_ids, snapshots, images = marks.widen(text, token_ids, snapshots, controls, limit)
        unparsed = (self._template.call_text,) if tools and self.has_unknown_calls else ()
        return ChatPrompt(
            token_ids,
            snapshots,
            opens_thinking=ending.endswith(reasoning.opener),
            may_think=self.thinks and not reasoning.is_off(ending) and not begun,
            starts_reply=not begun,
            format=self.format,
            markers=(*self.format.markers, *unparsed),
            images=images,
        )

    def verbatim(
        self, messages: Sequence[Message], options: Mapping[str, Any], limit: int
    ) -> list[int]:
        """For a template with roles of its own, as a reranker has. Nothing is made up for."""
        guarded = map_strings(self._tokenizer.guard, list(messages))
        return self._tokenizer.encode_guarded(self._template.render(guarded, options), limit)

    def _adapt(
        self, conversation: list[Message], unlisted_tools: Sequence[Mapping[str, Any]]
    ) -> list[Message]:
        """Move into the messages' text whatever this template has no place for."""
        template, parser = self._template, self.format.tools
        system = conversation.pop(0)["content"] if conversation[0]["role"] == "system" else None
        if unlisted_tools:
            system = paragraphs(system or "", parser.describe(unlisted_tools))
        for message in conversation:
            if "tool_calls" in message and not (template.format and template.writes_calls):
                functions = (call["function"] for call in message.pop("tool_calls"))
                calls = [
                    parser.write_call(one["name"], json.dumps(one["arguments"], ensure_ascii=False))
                    for one in functions
                ]
                message["content"] = paragraphs(message["content"], parser.frame.around(calls))
            elif message["role"] == "tool" and not (template.format and template.writes_results):
                message.update(role="user", content=written_result(message["content"]))
        if template.must_alternate:
            conversation = alternating(conversation)
        if system is not None and template.has_system:
            conversation.insert(0, {"role": "system", "content": system})
        elif system:
            conversation[0]["content"] = paragraphs(system, conversation[0]["content"])
        recalled = self.format.reasoning.recalled
        return [
            recalled(message) if self.thinks and "reasoning_content" in message else message
            for message in self.format.adapt(conversation)
        ]

    def _snapshots(
        self,
        conversation: list[Message],
        variables: Mapping[str, Any],
        rendered: str,
        token_ids: list[int],
    ) -> tuple[int, ...]:
        """Where later prompts are likely to part from this one.

        That is at the first question (a new conversation), at the last question (an edit), at the
        answer to it (whose reasoning the next question removes) and at the reply to come. Each
        lies just after a control token, where tokens cannot merge with whatever follows.
        """
        ends = [index + 1 for index, token in enumerate(token_ids) if token in self._landmark_ids]
        questions = [index for index, turn in enumerate(conversation) if turn["role"] == "user"]
        counts = {len(self._landmarks.findall(rendered))}
        for index in {questions[0], questions[-1]}:
            asked = [*conversation[:index], {"role": "user", "content": PROBE}]
            text = self._template.example(asked, **variables)
            counts.add(len(self._landmarks.findall(text, 0, max(text.rfind(PROBE), 0))))
            if index == questions[-1]:
                counts.add(len(self._landmarks.findall(text)))
        positions = {ends[count - 1] for count in counts if 0 < count <= len(ends)}
        return tuple(sorted(positions - {len(token_ids)}))
