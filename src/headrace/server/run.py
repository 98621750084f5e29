"""Carrying a job's events from the engine's thread to the event loop."""

import asyncio
import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from time import perf_counter

from headrace.engine import Engine, requests
from headrace.frontend.choice import Choice
from headrace.frontend.events import Event, Usage
from headrace.server.http.errors import ApiError, as_api_error, shutting_down

_LEAST_REST = 0.001  # seconds
_REST_PER_RUN = 0.0005  # some ten times what writing to one client takes
_LEAST_WAIT_FOR_A_STEP = 0.002
_REST_WITHOUT_A_CORE = 0.025


class Pump:
    """Wakes waiting runs, then rests in proportion to how many it woke.

    The engine's thread shares the GIL with the event loop, and a write for every token of many
    streams would slow a fast GPU. So a crowd gets its tokens in batches, and a lone stream at once.
    A rest ends with the engine's next delivery, when it has just started a step and has no need of
    the GIL. A timer ends it only if none comes.
    """

    def __init__(self, spare_core: bool) -> None:
        """Without a `spare_core`, every write stalls all of the engine's threads."""
        self._spare_core = spare_core
        self._loop = asyncio.get_running_loop()
        self._ready: deque[asyncio.Event] = deque()
        self._rested_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def wake(self, waiter: asyncio.Event, urgent: bool) -> None:
        """From any thread."""
        self._ready.append(waiter)
        if (urgent or perf_counter() >= self._rested_at) and not self._loop.is_closed():
            self._rested_at = math.inf
            self._loop.call_soon_threadsafe(self._tick)

    def _tick(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._rested_at = 0.0  # first, so that a waiter added meanwhile is never missed
        if waiters := {self._ready.popleft() for _ in range(len(self._ready))}:
            rest = max(_LEAST_REST, _REST_PER_RUN * len(waiters))
            longest = rest + max(rest, _LEAST_WAIT_FOR_A_STEP)
            if not self._spare_core:
                rest = longest = max(longest, _REST_WITHOUT_A_CORE)
            self._rested_at = perf_counter() + rest
            self._timer = self._loop.call_later(longest, self._tick)
        for waiter in waiters:
            waiter.set()


class Run:
    """A job in the engine. Creating it raises if the engine refuses."""

    def __init__(self, engine: Engine, pump: Pump, choices: Sequence[Choice]) -> None:
        self.choices = choices
        self.started = perf_counter()
        self.first_token_at: float | None = None
        self.progress: requests.Progress | None = None
        self.failure: ApiError | None = None
        self._pump = pump
        self._admitted_at = self._last_token_at = 0.0
        self._inbox: deque[tuple[int, requests.Event]] = deque()
        self._arrived = asyncio.Event()
        self._unechoed = {index: one.echo for index, one in enumerate(choices) if one.echo}
        self._early: list[tuple[int, requests.Event]] = []  # came before their prompt's scores
        tickets = engine.submit_all(
            [(choice.request, partial(self._post, index)) for index, choice in enumerate(choices)],
            shed_load=True,
        )
        self._tickets = dict(enumerate(tickets))  # of the choices that have not ended

    @property
    def finished(self) -> bool:
        return not self._tickets and not self.failure

    @property
    def usage(self) -> Usage:
        parts = [choice.usage for choice in self.choices]
        first = self.first_token_at
        return Usage(
            prompt_tokens=sum(part.prompt_tokens for part in parts),
            cached_tokens=sum(part.cached_tokens for part in parts),
            output_tokens=sum(part.output_tokens for part in parts),
            reasoning_tokens=sum(part.reasoning_tokens for part in parts),
            dropped_messages=parts[0].dropped_messages,
            prefill_seconds=max(0.0, first - self._admitted_at) if first else 0.0,
            decode_seconds=self._last_token_at - first if first else 0.0,
        )

    def fail(self, error: ApiError) -> None:
        """End it early, unless it has ended."""
        if self._tickets:
            self.failure = error
        # Tickets lead back here, and the cycle would keep the prompt until a full collection.
        while self._tickets:
            self._tickets.popitem()[1].cancel()
        self._arrived.set()

    def pause(self) -> None:
        for ticket in self._tickets.values():
            ticket.pause()

    def resume(self) -> None:
        for ticket in self._tickets.values():
            ticket.resume()

    def interrupt(self) -> None:
        """Make `next_events` return, perhaps with nothing."""
        self._arrived.set()

    async def next_events(self) -> Iterator[tuple[int, Event]]:
        """Whatever has arrived, each with its choice's index. Raises the job's failure."""
        if not self.failure:
            await self._arrived.wait()
        if self.failure:
            raise self.failure
        self._arrived.clear()
        arrived = [*self._early, *(self._inbox.popleft() for _ in range(len(self._inbox)))]
        unscored = {index for index, echo in self._unechoed.items() if not echo.complete}
        self._early = []
        return self._read(arrived, unscored)

    def _read(
        self, arrived: list[tuple[int, requests.Event]], unscored: set[int]
    ) -> Iterator[tuple[int, Event]]:
        for index, event in arrived:
            match event:
                case _ if index not in self._tickets:
                    pass
                case requests.Failed():
                    self.fail(as_api_error(event.error))
                case requests.Finished(reason="cancelled"):
                    self.fail(shutting_down())
                case _ if index in unscored:
                    self._early.append((index, event))
                case _:
                    choice = self.choices[index]
                    events = chain(self._unechoed.pop(index, ()), choice.read(event))
                    if choice.end:
                        self._tickets.pop(index).cancel()
                    yield from zip(repeat(index), events)

    def _post(self, index: int, event: requests.Event) -> None:
        """On the engine's thread."""
        urgent = isinstance(event, requests.Finished | requests.Failed)
        match event:
            case requests.Token():
                self._last_token_at = event.time
                if self.first_token_at is None:
                    self.first_token_at, urgent = event.time, True
            case requests.Progress():
                self.progress, self._admitted_at = event, self._admitted_at or perf_counter()
            case requests.PromptScores() if echo := self.choices[index].echo:
                echo.add(event)  # packed at once: no pause stops a prompt's scores
                return
        self._inbox.append((index, event))
        self._pump.wake(self._arrived, urgent)
