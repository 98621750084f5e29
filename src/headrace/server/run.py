"""Carrying a job's events from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter

from headrace.engine import Engine, requests
from headrace.server.choice import Choice
from headrace.server.http.errors import ApiError, as_api_error
from headrace.server.job import Event, Usage

_REST_PER_RUN = 0.001  # seconds; over ten times what writing to one client takes
_REST_WITHOUT_A_CORE = 0.05


class Pump:
    """Wakes waiting runs, then rests in proportion to how many it woke.

    The engine's thread shares the GIL with the event loop, and a write for every token of many
    streams would slow a fast GPU. So a crowd gets its tokens in batches, and a lone stream at once.
    """

    def __init__(self, spare_core: bool) -> None:
        """Without a `spare_core`, every write stalls all of the engine's threads."""
        self._least_rest = 0 if spare_core else _REST_WITHOUT_A_CORE
        self._loop = asyncio.get_running_loop()
        self._ready: deque[asyncio.Event] = deque()
        self._ticking = False
        self._timer: asyncio.TimerHandle | None = None

    def wake(self, waiter: asyncio.Event, urgent: bool) -> None:
        """From any thread."""
        self._ready.append(waiter)
        if (urgent or not self._ticking) and not self._loop.is_closed():
            self._ticking = True
            self._loop.call_soon_threadsafe(self._tick)

    def _tick(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._ticking = False  # first, so that a waiter added meanwhile is never missed
        if waiters := {self._ready.popleft() for _ in range(len(self._ready))}:
            self._ticking = True
            rest = max(self._least_rest, _REST_PER_RUN * len(waiters))
            self._timer = self._loop.call_later(rest, self._tick)
        for waiter in waiters:
            waiter.set()


class Run:
    """A job in the engine. Creating it raises if the engine refuses."""

    def __init__(self, engine: Engine, pump: Pump, choices: Sequence[Choice], n: int) -> None:
        """Each group of `n` choices shares a prompt, which the usage counts once."""
        self.choices = choices
        self.usage = Usage(prompt_tokens=sum(len(choice.request.prompt) for choice in choices[::n]))
        self.started = perf_counter()
        self.first_token_at: float | None = None
        self.abandoned = False
        self._n = n
        self._pump = pump
        self._open = len(choices)
        self._cached: dict[int, int] = {}
        self._inbox: deque[tuple[int, requests.Event]] = deque()
        self._arrived = asyncio.Event()
        self._events = [(i, event) for i, choice in enumerate(choices) for event in choice.begin()]
        self._failure: ApiError | None = None
        self._tickets = engine.submit_all(
            [(choice.request, partial(self._post, index)) for index, choice in enumerate(choices)],
            shed_load=True,
        )

    @property
    def finished(self) -> bool:
        return self.abandoned or not self._open

    def abandon(self) -> None:
        """The client has gone."""
        self.abandoned = self.abandoned or bool(self._open)
        self.close()
        self._arrived.set()

    def close(self) -> None:
        # Tickets lead back here, and the cycle would keep the prompt until a full collection.
        while self._tickets:
            self._tickets.pop().cancel()

    def interrupt(self) -> None:
        """Make `next_events` return, perhaps with nothing."""
        self._arrived.set()

    async def next_events(self) -> list[tuple[int, Event]]:
        """Whatever has arrived, each with its choice's index. Raises the job's failure."""
        if self._failure:
            raise self._failure
        await self._arrived.wait()
        self._arrived.clear()
        events, self._events = self._events, []
        for _ in range(0 if self.abandoned else len(self._inbox)):
            index, event = self._inbox.popleft()
            choice = self.choices[index]
            if not choice.ended and not self._failure:
                events += [(index, part) for part in self._read(index, choice, event)]
                if choice.ended:
                    self._open -= 1
                    self._tickets[index].cancel()
        return events

    def _read(self, index: int, choice: Choice, event: requests.Event) -> Sequence[Event]:
        match event:
            case requests.Token():
                return choice.read(event, self.usage)
            case requests.PromptScores():
                return choice.read_prompt(event)
            case requests.Progress() if index % self._n == 0 and index not in self._cached:
                self._cached[index] = event.cached_tokens
                self.usage.cached_tokens += event.cached_tokens
            case requests.Finished(reason="cancelled"):
                self._failure = ApiError(503, "the server is shutting down")
            case requests.Finished():
                return choice.end(cut_short=event.reason == "length")
            case requests.Failed():
                self._failure = as_api_error(event.error)
        return ()

    def _post(self, index: int, event: requests.Event) -> None:
        """On the engine's thread."""
        self._inbox.append((index, event))
        urgent = isinstance(event, requests.Finished | requests.Failed)
        if self.first_token_at is None and isinstance(event, requests.Token):
            self.first_token_at, urgent = event.time, True
        self._pump.wake(self._arrived, urgent)
