"""Splitting a reply, as it arrives, into reasoning, content and tool calls."""

import re
from collections.abc import Iterable, Mapping

from headrace.text.formats.arguments import Schema
from headrace.text.formats.calls import (
    FUNCTION_OPEN,
    Call,
    read_json_call,
    read_xml_call,
)
from headrace.text.formats.dialects import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN, Dialect
from headrace.text.formats.scanner import Markers, Reading, Scanner
from headrace.text.reply.parts import Content, Part, Reasoning, ToolCall
from headrace.text.tokenizer.streaming import StopStrings

_NEWLINES = re.compile(r"\n*")
_THINKING_ENDS = Markers(THINK_CLOSE)


class _TrailingSpace:
    """Holds back white space until something follows it, since before a tag it is framing."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def push(self, text: str) -> str:
        if not (body := text.rstrip()):
            self._held.append(text)
            return ""
        released, self._held = self.flush() + body, [text[len(body) :]]
        return released

    def flush(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class TextParser:
    """Stop strings apply to content only. With no arguments, all text is content."""

    def __init__(
        self,
        *,
        opens_thinking: bool = False,
        may_think: bool = False,
        tools: Mapping[str, Schema] | None = None,
        dialect: Dialect = Dialect.JSON,
        stop: Iterable[str] = (),
        single_call: bool = False,
    ) -> None:
        """`tools` maps each name to the schema of its parameters."""
        self.calls = 0  # complete ones
        self.thinking = opens_thinking
        self._tools = tools or {}
        self._dialect = dialect
        self._single_call = single_call
        # Models slip into a neighbouring dialect's opening, or leave the outer tag out.
        openers = {dialect.opener, FUNCTION_OPEN if dialect is Dialect.XML else CALL_OPEN}
        self._openers = tuple(openers) if tools else ()
        self._stop = StopStrings(stop)
        self._space = _TrailingSpace()
        self._cut_short = False
        self._last_calls_at: int | None = None  # unread characters where the closing calls began
        self._parts: list[Part] = []
        self._scanner = Scanner()
        self._reading = self._reply(may_think)

    @property
    def stop_string(self) -> str | None:
        return self._stop.matched

    @property
    def done(self) -> bool:
        """Nothing that follows will be used."""
        return self._stop.matched is not None or (self._single_call and self.calls > 0)

    def push(self, text: str) -> list[Part]:
        self._scanner.feed(text)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self, cut_short: bool = False) -> list[Part]:
        """`cut_short` says that a limit ended the reply, so an open call is not a mistake."""
        self._cut_short = cut_short
        self._scanner.ended = True
        return self.push("")

    def _reply(self, may_think: bool) -> Reading[None]:
        scanner = self._scanner
        if may_think and not self.thinking:
            space = yield from scanner.span()
            self.thinking = yield from scanner.take(THINK_OPEN)
            self._content("" if self.thinking else space)
        if self.thinking:
            yield from self._thinking()
        if self._tools and self._dialect is Dialect.GRANITE:
            self._content((yield from scanner.span()))
            if (yield from scanner.sees("[")):
                yield from self._calls("")
        markers = Markers(*self._openers)
        while not self.done and (opener := (yield from scanner.until(markers, self._content))):
            self._show(self._stop.flush())
            if not self.done:
                yield from self._calls(opener)
        if not (self._single_call and self.calls):
            self._show(self._stop.flush())
            if (space := self._space.flush()) and self._last_calls_at is None:
                self._parts.append(Content(space))

    def _thinking(self) -> Reading[None]:
        """A call made while thinking counts only if the reply ends with it."""
        scanner, space = self._scanner, _TrailingSpace()

        def reason(text: str) -> None:
            if text := space.push(text):
                self._parts.append(Reasoning(text))

        yield from scanner.span()
        markers, drafted = Markers(THINK_CLOSE, *self._openers), []
        while (marker := (yield from scanner.until(markers, reason))) in self._openers:
            opening = f"{marker}{(yield from scanner.span())}"
            if marker == FUNCTION_OPEN or (yield from scanner.sees(FUNCTION_OPEN, "{", "[")):
                drafted.append(opening)
                yield from scanner.until(_THINKING_ENDS, drafted.append)
                break
            reason(opening)
        self.thinking = False
        yield from scanner.span(_NEWLINES)
        if draft := "".join(drafted):
            after = yield from scanner.span()
            last = (yield from scanner.at_end()) and not self._cut_short
            start = self._closing_calls(draft) if last else len(draft)
            reason(draft[:start])
            scanner.feed(draft[start:])
            self._content("" if last else after)

    def _closing_calls(self, text: str) -> int:
        """Where the calls that `text` ends with begin, or its length if there are none."""
        trial = TextParser(tools=self._tools, dialect=self._dialect)
        trial.push(text)
        trial.finish()
        return len(text) - (trial._last_calls_at or 0)

    def _calls(self, opener: str) -> Reading[None]:
        """One call, or a list of them. What turns out not to be a call comes back as content."""
        scanner = self._scanner
        began = scanner.unread + len(opener)
        announced = opener not in ("", FUNCTION_OPEN)
        scanner.record()
        if announced:
            yield from scanner.span()
        listed = opener != FUNCTION_OPEN and (yield from scanner.take("["))
        while True:
            # A misspelt tool is the client's to report, if the model clearly meant a call.
            call = Call()
            yield from scanner.span()
            if opener == FUNCTION_OPEN or (yield from scanner.take(FUNCTION_OPEN)):
                well_formed = yield from read_xml_call(scanner, call, self._tools)
            else:
                well_formed = yield from read_json_call(scanner, call)
            text = opener + scanner.recorded()
            known = call.name if announced else call.name in self._tools
            if not (well_formed and known and call.has_object()):
                if self._cut_short and (opener or call.name in self._tools):
                    break
                self._content(text)
                return
            self._emit(ToolCall(call.name, "".join(call.pieces)))
            self._last_calls_at = self._last_calls_at or began
            yield from scanner.span()
            if self.done or not listed or not (yield from scanner.take(",")):
                break
            opener = ""
            scanner.record()
        for closer in ("]", CALL_CLOSE)[not listed :]:
            if (yield from scanner.take(closer)):
                yield from scanner.span()
        if self._cut_short:
            yield from scanner.until(Markers(), lambda _: None)  # half a tag

    def _emit(self, part: ToolCall) -> None:
        self._space.flush()
        self._parts.append(part)
        self.calls += 1

    def _content(self, text: str) -> None:
        self._show(self._stop.push(text))

    def _show(self, text: str) -> None:
        if text := self._space.push(text) if self._tools else text:
            self._last_calls_at = None
            self._parts.append(Content(text))
