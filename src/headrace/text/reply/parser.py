"""Splitting a reply, token by token, into reasoning, content and tool calls."""

from dataclasses import replace

from headrace.text.parsers.reader import Reader
from headrace.text.parsers.scanner import Reading
from headrace.text.reply.parts import Part, ToolCall
from headrace.text.reply.stops import StopSet
from headrace.text.tokenizer.streaming import IncrementalDecoder


class ReplyParser:
    def __init__(
        self,
        decoder: IncrementalDecoder | None,
        reader: Reader,
        reading: Reading[None],
        stops: StopSet,
    ) -> None:
        """`reading` is the format's pass over the reply, which fills `reader`."""
        self._decoder, self._reader, self._reading, self._stops = decoder, reader, reading, stops

    @property
    def done(self) -> bool:
        """Nothing that follows will be used."""
        return self._reader.done

    @property
    def thinking(self) -> bool:
        return self._reader.thinking

    @property
    def calls(self) -> int:
        return self._reader.calls

    @property
    def stop_string(self) -> str | None:
        return self._reader.stop.matched

    def push(self, token: int) -> list[Part]:
        text = self._decoder.push(token) if self._decoder else ""
        self._read(text or self._stops.stand_ins.get(token, ""))
        return self._parts()

    def finish(self, cut_short: bool = False) -> list[Part]:
        """`cut_short` says that a limit ended the reply, so an open call is not a mistake."""
        self._reader.cut_short = cut_short
        self._reader.scanner.ended = True
        self._read(self._decoder.flush() if self._decoder else "")
        self._reader.close()
        return self._parts()

    def _read(self, text: str) -> None:
        self._reader.scanner.feed(text)
        next(self._reading, None)

    def _parts(self) -> list[Part]:
        parts, self._reader.parts = self._reader.parts, []
        if not self._stops.stand_ins:
            return parts
        shown = self._stops.without_stand_ins
        return [
            ToolCall(shown(part.name), shown(part.arguments))
            if isinstance(part, ToolCall)
            else replace(part, text=shown(part.text))
            for part in parts
            if isinstance(part, ToolCall) or shown(part.text)
        ]
