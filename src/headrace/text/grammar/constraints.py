"""Holding a reply to a grammar and a budget of reasoning, token by token."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from headrace.text.grammar.compiler import GrammarCompiler
from headrace.text.grammar.matchers import Grammar, Mask, Matcher
from headrace.text.parsers.reasoning import ReasoningParser

_MARKER_BYTES = 64
_GAP_TOKENS = 2  # line breaks allowed between the reasoning and the answer


@dataclass(frozen=True)
class Binding:
    """A grammar for the answer: all of it, or if there are triggers, only from one of them on.

    Each trigger maps to the text that stands for it in the grammar.
    """

    grammar: Grammar
    triggers: Mapping[str, str] = field(default_factory=dict)
    leading_triggers: Mapping[str, str] = field(default_factory=dict)  # at the answer's start

    @property
    def from_start(self) -> bool:
        return not (self.triggers or self.leading_triggers)


class _Phase(Enum):
    UNDECIDED = auto()  # the model may still open its reasoning
    THINKING = auto()
    GAP = auto()
    FREE = auto()  # any text, until a trigger
    BOUND = auto()


class ReplyConstraint:
    """Leaves the reasoning free, but closes it after `budget` tokens."""

    def __init__(
        self,
        compiler: GrammarCompiler,
        reasoning: ReasoningParser,
        binding: Binding | None,
        *,
        opens_thinking: bool = False,
        may_think: bool = False,
        budget: int | None = None,
    ) -> None:
        self._compiler, self._reasoning, self._binding = compiler, reasoning, binding
        self._matcher = Matcher(binding.grammar) if binding else None
        self._from_start = binding is not None and binding.from_start
        self._opening = tuple(compiler.encode(reasoning.opener))
        self._closing = tuple(compiler.encode(reasoning.closer))
        self._budget = budget
        self._phase = _Phase.BOUND if self._from_start else _Phase.FREE
        if opens_thinking or may_think:
            self._phase = _Phase.THINKING if opens_thinking else _Phase.UNDECIDED
        self._tokens = 0  # in this phase
        self._recent = b""  # the end of this phase's text, less white space at its start
        self._pending: tuple[int, ...] = ()  # which may yet turn out to open the reasoning

    def allowed(self) -> Mask | None:
        compiler = self._compiler
        if self._phase is _Phase.THINKING:
            if self._budget is not None and 0 <= self._tokens - self._budget < len(self._closing):
                return compiler.mask_of([self._closing[self._tokens - self._budget]])
            return compiler.unending if self._from_start else None
        if self._phase is _Phase.UNDECIDED and self._from_start:
            return self._mask_after(self._pending) | compiler.mask_of(
                [self._opening[len(self._pending)]]
            )
        if self._phase is _Phase.GAP:
            return self._mask_after(()) | compiler.mask_of(compiler.line_breaks)
        return self._mask_after(()) if self._phase is _Phase.BOUND else None

    def advance(self, token: int) -> None:
        if token in self._compiler.stop_ids:
            return
        self._tokens += 1
        text = self._compiler.tokenizer.token_bytes(token)
        self._recent = self._recent[-_MARKER_BYTES:] + text if self._recent else text.lstrip()
        if self._phase is _Phase.UNDECIDED:
            self._decide(token)
        elif self._phase is _Phase.THINKING:
            _, closed, rest = self._recent.partition(self._reasoning.closer.encode())
            if closed:
                self._enter(_Phase.GAP if self._from_start else _Phase.FREE, rest.lstrip())
        elif self._phase is _Phase.FREE:
            self._watch_for_trigger()
        elif self._phase is _Phase.GAP and token in self._compiler.line_breaks:
            self._phase = _Phase.GAP if self._tokens < _GAP_TOKENS else _Phase.BOUND
        else:
            self._consume([token])

    def fork(self) -> Self:
        twin = copy(self)
        twin._matcher = self._matcher.fork() if self._matcher else None
        return twin

    def _enter(self, phase: _Phase, text: bytes = b"") -> None:
        self._phase, self._tokens, self._recent = phase, 0, text

    def _decide(self, token: int) -> None:
        opener = self._reasoning.opener.encode()
        self._pending += (token,) if self._from_start else ()
        if self._recent.startswith(opener):
            self._enter(_Phase.THINKING)
        elif self._pending != self._opening[: len(self._pending)]:
            self._consume(list(self._pending))
        elif not opener.startswith(self._recent):
            self._phase = _Phase.FREE
            self._watch_for_trigger()

    def _watch_for_trigger(self) -> None:
        if not (self._binding and self._matcher):
            return
        # Once `_recent` has lost its start, it is longer than a leading trigger and one token.
        leading = self._binding.leading_triggers if len(self._recent) <= _MARKER_BYTES else {}
        for trigger, proper in (*self._binding.triggers.items(), *leading.items()):
            before, found, rest = self._recent.partition(trigger.encode())
            if found and not (before and trigger in leading):
                self._phase = _Phase.BOUND
                tokens = self._compiler.index.greedy_tokenize(proper + rest.decode(errors="ignore"))
                self._matcher.tokens += tokens[: self._matcher.allowed_of(tokens)]
                return

    def _consume(self, tokens: list[int]) -> None:
        assert self._matcher
        self._phase = _Phase.BOUND
        self._matcher.tokens += tokens

    def _mask_after(self, tokens: tuple[int, ...]) -> Mask:
        assert self._matcher
        if not tokens:
            return self._matcher.mask()
        if self._matcher.allowed_of(list(tokens)) < len(tokens):
            return self._compiler.mask_of(())
        ahead = self._matcher.fork()
        ahead.tokens += tokens
        return ahead.mask()
