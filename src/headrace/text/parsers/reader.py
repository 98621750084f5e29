"""Splitting a reply's text, as it arrives, into reasoning, content and tool calls."""

import re
from collections.abc import Callable, Mapping

from headrace.text.parsers.scanner import Markers, Reading, Scanner
from headrace.text.parsers.tool_parser import Call, ToolParser, tags
from headrace.text.parsers.values import load_json
from headrace.text.reply.parts import Content, Part, Reasoning, ToolCall
from headrace.text.reply.stops import StopSet, StopStrings
from headrace.text.schemas import Schema

_NEWLINES = re.compile(r"\n*")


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


class Reader:
    """The steps from which a `ReasoningParser` reads a reply. Stop strings see content only."""

    def __init__(
        self,
        parser: ToolParser,
        tools: Mapping[str, Schema],
        *,
        accepts: Callable[[ToolCall], bool] = lambda call: True,
        stop: StopSet | None = None,
        single_call: bool = False,
        continues: bool = False,
    ) -> None:
        """`tools` maps each name to the schema of its parameters. A call must be `accepts`ed."""
        self.scanner = Scanner()
        self.parts: list[Part] = []
        self.stop = StopStrings(stop or StopSet((), {}))
        self.continues = continues  # the prompt ended inside the answer
        self.thinking = False
        self.cut_short = False  # a limit ended the reply, so an open call is not a mistake
        self.calls = 0
        self._parser, self._tools, self._accepts = parser, tools, accepts
        self._single_call = single_call
        self._openers = tuple(parser.openers) if tools else ()
        self._space, self._reasoning_space = _TrailingSpace(), _TrailingSpace()
        self._last_calls_at: int | None = None  # unread characters where the closing calls began

    @property
    def done(self) -> bool:
        """Nothing that follows will be used."""
        return self.stop.matched is not None or (self._single_call and self.calls > 0)

    def reason(self, text: str) -> None:
        if text := self._reasoning_space.push(text):
            self.parts.append(Reasoning(text))

    def content(self, text: str) -> None:
        self._show(self.stop.push(text))

    def close(self) -> None:
        """Let out what was held back."""
        if not (self._single_call and self.calls):
            self._show(self.stop.flush())
            if (space := self._space.flush()) and self._last_calls_at is None:
                self.parts.append(Content(space))

    def read_reasoning(self, closer: str) -> Reading[None]:
        """A call made while thinking counts only if the reply ends with it."""
        scanner = self.scanner
        yield from scanner.span()
        marker = yield from scanner.until(Markers(closer, *self._openers), self.reason)
        drafted = [marker] if marker and marker != closer else []
        if drafted:
            yield from scanner.until(Markers(closer), drafted.append)
        self.thinking = False
        yield from scanner.span(_NEWLINES)
        if draft := "".join(drafted):
            after = yield from scanner.span()
            last = (yield from scanner.at_end()) and not self.cut_short
            start = self._closing_calls(draft) if last else len(draft)
            self.reason(draft[:start])
            scanner.put_back(draft[start:])
            self.content("" if last else after)

    def read_answer(self) -> Reading[None]:
        """Content and calls, to the end of the reply."""
        scanner = self.scanner
        if self._tools and self._parser.leading and not self.continues:
            self.content((yield from scanner.span()))
            if (yield from scanner.sees(*{opener[0] for opener in self._parser.leading})):
                yield from self.read_calls()
        markers = Markers(*self._openers)
        while not self.done and (opener := (yield from scanner.until(markers, self.content))):
            scanner.put_back(opener)
            yield from self.read_calls(opener)

    def read_calls(self, opener: str = "") -> Reading[None]:
        """Those in one frame. What turns out not to be a call comes back as content."""
        self._show(self.stop.flush())
        if self.done:
            return
        scanner, frame = self.scanner, self._parser.frame
        began, announced = scanner.unread, opener in self._parser.announcements
        scanner.record()
        yield from scanner.skip(opener if announced else "", *tags(frame.opening))
        listed = yield from scanner.skip("[")
        while True:
            yield from scanner.skip(*tags(frame.before))
            call = Call()
            well_formed = yield from self._parser.read_call(scanner, call, self._tools)
            text = scanner.recorded()
            # A misspelt tool is the client's to report, if the model clearly meant a call.
            known = bool(call.name) if announced else call.name in self._tools
            if not (well_formed and known and self._emit(ToolCall(call.name, call.arguments))):
                if self.cut_short and (opener or known):
                    break
                self.content(text or (yield from scanner.character()))
                return
            self._last_calls_at = self._last_calls_at or began
            if self.done:
                return
            yield from scanner.skip(*tags(frame.after))
            if not (yield from self._another_call(listed)):
                break
            scanner.record()
        yield from scanner.skip("]" if listed else "", *tags(frame.closing))
        if self.cut_short:
            yield from scanner.until(Markers(), lambda _: None)  # half a tag

    def _another_call(self, listed: bool) -> Reading[bool]:
        if listed:
            return (yield from self.scanner.take(","))
        closers = tags(self._parser.frame.closing)
        if not closers or (yield from self.scanner.at_end()):
            return False
        return not (yield from self.scanner.sees(*closers))

    def _closing_calls(self, text: str) -> int:
        """Where the calls that `text` ends with begin, or its length if there are none."""
        trial = Reader(self._parser, self._tools, accepts=self._accepts)
        trial.scanner.feed(text)
        trial.scanner.ended = True
        next(trial.read_answer(), None)
        return len(text) - (trial._last_calls_at or 0)

    def _emit(self, call: ToolCall) -> bool:
        try:
            whole = isinstance(load_json(call.arguments), dict)
        except ValueError:
            return False
        if accepted := whole and self._accepts(call):
            self._space.flush()
            self.parts.append(call)
            self.calls += 1
        return accepted

    def _show(self, text: str) -> None:
        if text := self._space.push(text) if self._tools else text:
            self._last_calls_at = None
            self.parts.append(Content(text))
