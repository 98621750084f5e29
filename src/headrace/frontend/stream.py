"""One reply for a Python caller: chunk by chunk, and then as a whole."""

import copy
import json
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from headrace.engine import Engine, requests
from headrace.engine.requests import Failed, Finished, Progress, Stats, Token
from headrace.frontend.choice import Choice
from headrace.frontend.events import Answer, EndReason, Event


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Logprob:
    """From the model's own distribution, before penalties, masks and temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, likeliest first


@dataclass(frozen=True)
class Chunk:
    """What one token adds. Text is held back while it may be part of a character or a stop."""

    text: str
    reasoning: str
    token_ids: tuple[int, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class Completion:
    text: str
    reasoning: str
    token_ids: list[int]  # with the token that ended the reply, if one did
    finish_reason: EndReason
    stats: Stats
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    dropped_messages: int = 0

    @property
    def message(self) -> dict[str, Any]:
        """The reply, to add to the conversation."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {
            k: v for k, v in optional.items() if v
        }


class _Inbox:
    """The engine's listener. It must not lead to the stream, which is cancelled by dropping it."""

    def __init__(self) -> None:
        self.events: SimpleQueue[requests.Event] = SimpleQueue()
        self._waiters: list[Callable[[], object]] = []

    def __call__(self, event: requests.Event) -> None:
        self.events.put(event)
        while self._waiters:
            with suppress(RuntimeError):  # its event loop has closed
                self._waiters.pop()()

    async def wait(self) -> None:
        import asyncio  # megabytes that other callers should not pay for

        arrived = asyncio.Event()
        self._waiters.append(partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set))
        if self.events.empty():
            await arrived.wait()


class Stream:
    """Chunks, for `for` or `async for`. Closing it, or dropping it, cancels the request."""

    def __init__(
        self,
        engine: Engine,
        choice: Choice,
        *,
        on_progress: Callable[[Progress], None] = lambda progress: None,
        owner: object = None,
    ) -> None:
        self._owner = owner  # which would close the engine if it were collected
        self._engine = engine
        self._choice = choice
        self._on_progress = on_progress
        self._chunks: list[Chunk] = []
        self._first_time = self._last_time = 0.0
        self._ending: Finished | Failed | None = None
        self._reading = threading.Lock()
        self._inbox = _Inbox()
        self._cancel = weakref.finalize(self, engine.submit(choice.request, self._inbox).cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        self._engine.require_own_process()
        try:
            with self._reading:
                while self._ending is None:
                    if chunk := self._read(self._inbox.events.get()):
                        return chunk
        except BaseException:  # such as Ctrl-C
            self.close()
            raise
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        self._engine.require_own_process()
        try:
            while self._ending is None:
                if self._inbox.events.empty():
                    await self._inbox.wait()
                elif chunk := self._read(self._inbox.events.get_nowait()):
                    return chunk
        except BaseException:  # such as the task's cancellation
            self.close()
            raise
        raise StopAsyncIteration

    def result(self) -> Completion:
        """Wait for the rest of the reply, and return all of it."""
        with self:
            for _ in self:
                pass
        if isinstance(self._ending, Failed):
            raise copy.copy(self._ending.error)
        assert self._ending and self._choice.end
        chunks = self._chunks
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        # The engine may have drawn a few more tokens before it heard of a stop string.
        seconds = self._last_time - self._first_time
        return Completion(
            text="".join(chunk.text for chunk in chunks),
            reasoning="".join(chunk.reasoning for chunk in chunks),
            token_ids=token_ids,
            finish_reason=self._choice.end.reason,
            stats=replace(
                self._ending.stats, generated_tokens=len(token_ids), decode_seconds=seconds
            ),
            tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
            logprobs=[score for chunk in chunks for score in chunk.logprobs],
            dropped_messages=self._choice.usage.dropped_messages,
        )

    def close(self) -> None:
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self, event: requests.Event) -> Chunk | None:
        choice = self._choice
        match event:
            case Progress():
                self._on_progress(event)
            case Token() if not choice.end:
                self._first_time, self._last_time = self._first_time or event.time, event.time
                return self._keep(choice.read(event), (event.id,))
            case Failed(error=error):
                self._ending = event
                raise copy.copy(error) from error.__cause__  # other requests may share it
            case Finished():
                self._ending = event
                rest = self._keep(choice.read(event), ())
                return rest if rest.text or rest.reasoning or rest.tool_calls else None
        return None

    def _keep(self, events: Sequence[Event], token_ids: tuple[int, ...]) -> Chunk:
        if self._choice.end:
            self.close()
        added = Answer(events)
        calls = tuple(
            ToolCall(f"call_{os.urandom(12).hex()}", call.name, json.loads(call.arguments))
            for call in added.calls
        )
        scores = tuple(
            Logprob(one.token, one.logprob or 0.0, dict(one.top)) for one in added.scores
        )
        self._chunks.append(Chunk(added.content, added.reasoning, token_ids, calls, scores))
        return self._chunks[-1]
