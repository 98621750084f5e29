"""How many drafts are worth verifying, judged from measured acceptance and step cost."""

from collections.abc import Sequence

_CHANCE_RATE = 0.1  # weight of the newest observation in each running mean
_COST_RATE = 0.25
_FORGETTING_RATE = 0.001
_ASSUMED_COST = 0.3  # of one more token in a step, relative to a plain step, until measured
_LEAST_GAIN = 1.05


class Chances:
    """Running estimates of how often each kind of draft is accepted."""

    def __init__(self, assumed: Sequence[float]) -> None:
        self._chances = list(assumed)

    def __getitem__(self, kind: int) -> float:
        return self._chances[min(kind, len(self._chances) - 1)]

    def record(self, kind: int, accepted: bool) -> None:
        kind = min(kind, len(self._chances) - 1)
        self._chances[kind] += _CHANCE_RATE * (accepted - self._chances[kind])


class Cost:
    """What each draft adds to the time of a step, drafting included, relative to a plain step."""

    def __init__(self) -> None:
        self._per_draft = _ASSUMED_COST

    def record(self, drafts: float, relative_time: float) -> None:
        # Anything far dearer than separate steps is a one-off, such as capturing a graph.
        per_draft = min(max((relative_time - 1) / drafts, 0.0), 1.5)
        self._per_draft += _COST_RATE * (per_draft - self._per_draft)

    def forget_a_little(self) -> None:
        """Drafts that look too dear are never tried, so the estimate must recover by itself."""
        if self._per_draft > _ASSUMED_COST:
            self._per_draft += _FORGETTING_RATE * (_ASSUMED_COST - self._per_draft)

    def best(self, chances: Sequence[float]) -> tuple[float, int]:
        """The best expected speed-up over plain steps, and the number of drafts that gives it.

        `chances[i]` is that of draft i being accepted once all before it are.
        """
        best, reached, tokens = (_LEAST_GAIN, 0), 1.0, 1.0
        for drafts, chance in enumerate(chances, start=1):
            reached *= chance
            tokens += reached
            best = max(best, (tokens / (1 + drafts * self._per_draft), drafts))
        return best
