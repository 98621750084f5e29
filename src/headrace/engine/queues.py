"""Everything that passes between the engine's thread and the others."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from headrace.engine.request_state import Outcome, RequestState
from headrace.engine.requests import Event, Failed, Finished
from headrace.errors import HeadraceError, InferenceError

logger = logging.getLogger(__name__)


def as_user_error(error: BaseException) -> HeadraceError:
    if isinstance(error, HeadraceError):
        return error
    logger.debug("unexpected failure", exc_info=error)
    summary = (str(error).splitlines() or ["no details"])[0]
    wrapped = InferenceError(f"Inference failed with {type(error).__name__}: {summary}")
    wrapped.__cause__ = error
    return wrapped


class Queues:
    """Senders raise `news` after they write, and the loop lowers it before it reads, so between
    two steps it has only that flag to check."""

    def __init__(self) -> None:
        self.news = False
        self.closing = False
        self.arrivals: deque[RequestState] = deque()
        self.changed: deque[RequestState] = deque()  # ended, paused or resumed
        self.lock = threading.Condition()  # re-entrant, since a finaliser may cancel
        self.find_change: Callable[[], str | None] = lambda: None  # in the weights' files
        self._outbox: list[tuple[RequestState, Event]] = []
        self._unanswered: set[RequestState] = set()

    def send(self, generations: list[RequestState]) -> None:
        self._unanswered.update(generations)
        self.arrivals.extend(generations)
        self._ring()

    def end(self, generation: RequestState, outcome: Outcome) -> None:
        if generation.outcome is None:
            generation.outcome = outcome
            self.changed.append(generation)
            self._ring()

    def set_paused(self, generation: RequestState, paused: bool) -> None:
        if generation.paused != paused:
            generation.paused = paused
            self.changed.append(generation)
            self._ring()

    def end_all(self) -> None:
        self.closing = True
        self._ring()

    def await_news(self) -> bool:
        """False once the loop has heard that the engine is closing."""
        with self.lock:
            self.lock.wait_for(lambda: self.news or self.closing)
            return self.news

    def _ring(self) -> None:
        with self.lock:
            self.news = True
            self.lock.notify()

    def post(self, generation: RequestState, event: Event) -> None:
        self._outbox.append((generation, event))

    def deliver(self) -> None:
        """A write stamps its file before it changes a byte, so whatever was computed before the
        check came from the weights that were loaded."""
        outbox, self._outbox = self._outbox, []
        change = self.find_change() if outbox else None
        for generation, event in outbox:
            if isinstance(event, Finished | Failed):
                self._unanswered.discard(generation)
                if change:
                    event = Failed(InferenceError(change))
            elif change:
                self.end(generation, InferenceError(change))
                continue
            try:
                generation.listener(event)
            except Exception as error:
                self.end(generation, as_user_error(error))

    def fail_all(self, error: HeadraceError) -> None:
        """For a loop that has broken off, wherever it left each request and its events."""
        self.arrivals.clear()
        while self._unanswered:
            with suppress(Exception):
                self._unanswered.pop().listener(Failed(error))
