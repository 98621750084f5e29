"""What a request asks of a reply, turned into parsers and constraints."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from headrace.errors import RequestError
from headrace.text.formats.dialects import THINK_CLOSE, THINK_OPEN, Dialect
from headrace.text.formats.reply import TextParser
from headrace.text.reply.options import ReplyOptions
from headrace.text.reply.parser import ReplyParser
from headrace.text.templates.chat import ChatPrompt
from headrace.text.tools import Tool

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from headrace.text.grammar.constraints import GrammarConstraint, ThinkingBudget
    from headrace.text.kit import TextKit


class ReplyPlan:
    """Shared by a request's choices, each of which takes its own parser and constraint."""

    def __init__(self, text: "TextKit", prompt: ChatPrompt, options: ReplyOptions) -> None:
        if options.stop and not text.has_tokenizer:
            raise RequestError("Stop strings need a tokenizer, and this model's files have none.")
        self._text, self._prompt, self._options = text, prompt, options
        self._tools = tools = _callable(options)
        self._dialect = text.chat.dialect if options.tools else Dialect.JSON
        self._controls = text.tokenizer.controls if text.has_tokenizer else {}
        opener = self._dialect.opener
        forbidden = options.tools and not tools and opener in self._controls
        self.banned = frozenset([self._controls[opener]] if forbidden else [])
        self._from_start = options.tool_choice == "required" or options.output is not None
        restricted = any(tool.strict for tool in tools) or 0 < len(tools) < len(options.tools)
        self._matcher: LLMatcher | None = None
        if self._from_start or restricted:
            from headrace.text.grammar.grammars import loosened

            try:
                self._matcher = text.grammars.compile(self._grammar(tools))
            except RequestError:
                if all(tool.strict for tool in tools):
                    raise
                self._matcher = text.grammars.compile(self._grammar([*map(loosened, tools)]))

    def parser(self) -> ReplyParser:
        parser = TextParser(
            opens_thinking=self._prompt.opens_thinking,
            may_think=self._prompt.may_think,
            tools={tool.name: tool.parameters for tool in self._tools},
            dialect=self._dialect,
            stop=self._options.stop,
            single_call=not self._options.parallel_calls,
        )
        tags = (THINK_OPEN, THINK_CLOSE, self._dialect.opener)
        kept = {self._controls[tag] for tag in tags if tag in self._controls}
        tokenizer = self._text.tokenizer if self._text.has_tokenizer else None
        return ReplyParser(tokenizer, parser, kept, self._prompt.starts_reply)

    def constraint(self) -> "GrammarConstraint | ThinkingBudget | None":
        if self._matcher is None and self._options.thinking_budget is None:
            return None
        from headrace.text.grammar.constraints import GrammarConstraint, ThinkingBudget

        prompt, budget, inner = self._prompt, self._options.thinking_budget, None
        if self._matcher:
            inner = GrammarConstraint(
                self._text.grammars,
                self._matcher,
                opens_thinking=prompt.opens_thinking,
                may_think=prompt.may_think,
                trigger=None if self._from_start else self._dialect.opener,
            )
        if budget is None or not (prompt.opens_thinking or prompt.may_think):
            return inner
        return ThinkingBudget(self._text.tokenizer, budget, prompt.opens_thinking, inner)

    def _grammar(self, tools: Sequence[Tool]) -> str:
        from headrace.text.grammar.grammars import calls_grammar, either, output_grammar

        wanted, single = self._options, not self._options.parallel_calls
        options = (
            [calls_grammar(tools, self._dialect, single, not self._from_start)] if tools else []
        )
        if wanted.output and wanted.tool_choice != "required":
            options.append(output_grammar(wanted.output))
        return either(options)


def _callable(options: ReplyOptions) -> list[Tool]:
    wanted = options.callable_tools
    if missing := (wanted or frozenset()) - {tool.name for tool in options.tools}:
        raise RequestError(f"tool_choice names {min(missing)!r}, which is not among the tools")
    tools = [tool for tool in options.tools if wanted is None or tool.name in wanted]
    if options.tool_choice == "required" and not tools:
        raise RequestError("tool_choice demands a call, but there is no function tool to call")
    return [] if options.tool_choice == "none" else tools
