"""Keeping one request's slow masks from slowing the others, whose steps wait for them."""

from dataclasses import dataclass

_FREE_SECONDS = 0.002  # for each token; a usual mask takes a small part of it
_SAVED_SECONDS = 0.1  # for the odd slow one, while a grammar's lexer is being built
_REST = 8  # times as long as a request took beyond those


@dataclass(slots=True)
class Pacing:
    rests_until: float = 0.0  # it sits steps out, if others can use them
    _saved: float = _SAVED_SECONDS

    def charge(self, seconds: float, tokens: int, now: float) -> None:
        self._saved = min(self._saved + tokens * _FREE_SECONDS - seconds, _SAVED_SECONDS)
        if self._saved < 0:
            self.rests_until, self._saved = now - _REST * self._saved, 0.0
