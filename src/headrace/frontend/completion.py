"""A request's tokens as text: chunk by chunk, and then as a whole."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Self

from headrace.engine.engine import Engine
from headrace.engine.requests import (
    Event,
    Failed,
    Finished,
    FinishReason,
    Progress,
    Request,
    Stats,
    Token,
)
from headrace.text import Content, Part, Reasoning, ReplyParser


@dataclass(frozen=True)
class Chunk:
    """What one token adds. Text is held back while it may be part of a character or a stop."""

    text: str
    reasoning: str
    token_ids: tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    text: str
    reasoning: str
    token_ids: list[int]  # with the token that ended the reply, if one did
    finish_reason: FinishReason
    stats: Stats


class Stream:
    """An iterator of chunks. Closing it, or dropping it, cancels the request."""

    def __init__(
        self,
        engine: Engine,
        request: Request,
        parser: ReplyParser,
        on_progress: Callable[[Progress], None] = lambda progress: None,
        owner: object = None,
    ) -> None:
        self._owner = owner  # which would close the engine if it were collected
        self._stop_ids = request.stop_ids
        self._parser = parser
        self._on_progress = on_progress
        self._chunks: list[Chunk] = []
        self._first_time = self._last_time = 0.0
        self._ending: Finished | Failed | None = None
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._cancel = weakref.finalize(self, engine.submit(request, self._events.put).cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        while self._ending is None:
            match event := self._events.get():
                case Progress():
                    self._on_progress(event)
                case Token() if not self._parser.done:
                    self._first_time = self._first_time or event.time
                    self._last_time = event.time
                    return self._read(event.id)
                case Failed(error=error):
                    self._ending = event
                    raise error
                case Finished():
                    self._ending = event
                    if rest := self._read_rest(event):
                        return rest
        raise StopIteration

    def result(self) -> Completion:
        """Wait for the rest of the reply, and return all of it."""
        with self:
            for _ in self:
                pass
        if not isinstance(self._ending, Finished):
            assert self._ending is not None
            raise self._ending.error
        token_ids = [token for chunk in self._chunks for token in chunk.token_ids]
        # The engine may have drawn a few more tokens before it heard of a stop string.
        seconds = self._last_time - self._first_time
        stats = replace(self._ending.stats, generated_tokens=len(token_ids), decode_seconds=seconds)
        return Completion(
            text="".join(chunk.text for chunk in self._chunks),
            reasoning="".join(chunk.reasoning for chunk in self._chunks),
            token_ids=token_ids,
            finish_reason="stop" if self._parser.done else self._ending.reason,
            stats=stats,
        )

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, token: int) -> Chunk:
        chunk = self._keep([] if token in self._stop_ids else self._parser.push(token), (token,))
        if self._parser.done:
            self._cancel()
        return chunk

    def _read_rest(self, finished: Finished) -> Chunk | None:
        parts = self._parser.finish(cut_short=finished.reason != "stop")
        chunk = self._keep(parts, ())
        return chunk if chunk.text or chunk.reasoning else None

    def _keep(self, parts: list[Part], token_ids: tuple[int, ...]) -> Chunk:
        text = "".join(part.text for part in parts if isinstance(part, Content))
        reasoning = "".join(part.text for part in parts if isinstance(part, Reasoning))
        self._chunks.append(Chunk(text, reasoning, token_ids))
        return self._chunks[-1]
