"""What a request asks of a reply, turned into parsers and constraints."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from headrace.errors import RequestError
from headrace.text.parsers.reader import Reader
from headrace.text.reply.options import ReplyOptions
from headrace.text.reply.parser import ReplyParser
from headrace.text.reply.parts import ToolCall
from headrace.text.reply.stops import StopSet
from headrace.text.templates.chat import ChatPrompt
from headrace.text.tokenizer.streaming import IncrementalDecoder

if TYPE_CHECKING:  # llguidance is loaded only for a reply that needs it
    from headrace.text.grammar.constraints import Binding, ReplyConstraint
    from headrace.text.kit import TextKit


class ReplyPlan:
    """Shared by a request's choices, each of which takes its own parser and constraint."""

    def __init__(self, text: "TextKit", prompt: ChatPrompt, options: ReplyOptions) -> None:
        if options.stop and not text.has_tokenizer:
            raise RequestError("Stop strings need a tokenizer, and this model's files have none.")
        self._text, self._prompt, self._options = text, prompt, options
        controls: dict[str, int] = {}
        hidden: dict[str, int] = {}
        self._markers: set[int] = set()
        if text.has_tokenizer:
            controls, special = text.tokenizer.controls, text.tokenizer.special
            self._markers = text.tokenizer.controls_in(prompt.markers)
            unshown = special - self._markers
            hidden = {name: token for name, token in controls.items() if token in unshown}
        self._stops = StopSet([*options.stop, *text.generation.stop], hidden)

        tools, parser = options.callable, prompt.format.tools
        self._schemas = {tool.name: tool.parameters for tool in tools}
        forbidden = parser.announcements if options.tools and not tools else []
        self.banned = frozenset(controls[tag] for tag in forbidden if tag in controls)
        strict = [tool for tool in tools if tool.strict]
        self._restricted = bool(strict) or len(tools) < len(options.tools)
        self._binding: Binding | None = None
        self._fits: Callable[[ToolCall], bool] = lambda call: True
        # Where calls open with a token of their own, banning it is enough, and costs no masks.
        needs_grammar = self._restricted and not (self.banned and not parser.leading)
        if needs_grammar or options.tool_choice == "required" or options.output:
            from headrace.text.grammar.binding import bind, strict_check

            if strict:
                self._fits = strict_check(text.grammars, strict)
            self._binding = bind(text.grammars, prompt, options)

    def parser(self) -> ReplyParser:
        prompt, decoder = self._prompt, None
        reader = Reader(
            prompt.format.tools,
            self._schemas,
            accepts=self._accepts,
            stop=self._stops,
            single_call=not self._options.parallel_calls,
            continues=not prompt.starts_reply,
        )
        reader.thinking = prompt.opens_thinking
        if self._text.has_tokenizer:
            decoder = IncrementalDecoder(self._text.tokenizer, self._markers, prompt.starts_reply)
        reading = prompt.format.reasoning.read(reader, prompt.may_think)
        return ReplyParser(decoder, reader, reading, self._stops)

    def constraint(self) -> "ReplyConstraint | None":
        prompt = self._prompt
        thinks = prompt.opens_thinking or prompt.may_think
        budget = self._options.thinking_budget if thinks else None
        if self._binding is None and budget is None:
            return None
        from headrace.text.grammar.constraints import ReplyConstraint

        return ReplyConstraint(
            self._text.grammars,
            prompt.format.reasoning,
            self._binding,
            opens_thinking=prompt.opens_thinking,
            may_think=prompt.may_think,
            budget=budget,
        )

    def _accepts(self, call: ToolCall) -> bool:
        return not self._restricted or (call.name in self._schemas and self._fits(call))
