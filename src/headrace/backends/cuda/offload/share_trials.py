"""Checking the calibrated CPU share against real steps, since other programs take cores too."""

from statistics import fmean

STEPS_BETWEEN_TRIALS = 256
COLD_STEPS = 4  # before the first trial
STEPS_BEFORE_A_RETRIAL = 16  # when the calibrated share has just lost, perhaps to one stall
MOST_PAIRS, LEAST_PAIRS = 16, 3
# The other share must save this much. Steps in a trial share one cache, which flatters the CPU.
CLEARLY_FASTER = 0.92
DECISIVE_LEAD = 2  # in steps of the faster share


class ShareTrials:
    """Now and then two shares take turns, step by step, and the faster one stays.

    It compares sums, because a busy machine makes a few steps very slow.
    """

    def __init__(self, share: float, rival: float) -> None:
        self._calibrated, self._shares = share, [share, rival]
        self._seconds: tuple[list[float], list[float]] = [], []
        self._steps = -COLD_STEPS  # of the trial; negative before it

    @property
    def winner(self) -> float:
        return self._shares[0]

    @property
    def share(self) -> float:
        """For the next step."""
        return self._shares[self._turn]

    @property
    def _turn(self) -> int:
        """In the order ABBA, so that work which alternates favours neither."""
        return (max(0, self._steps) + 1) // 2 % 2

    def record(self, seconds: float) -> None:
        if self._steps >= 0:
            self._seconds[self._turn].append(seconds)
        self._steps += 1
        pairs, odd = divmod(self._steps, 2)
        if odd or pairs < LEAST_PAIRS or (pairs < MOST_PAIRS and not self._is_decided):
            return
        holder, challenger = map(sum, self._seconds)
        pause = STEPS_BETWEEN_TRIALS
        if challenger < CLEARLY_FASTER * holder:
            if self.winner == self._calibrated:
                pause = STEPS_BEFORE_A_RETRIAL
            self._shares.reverse()
        self._seconds, self._steps = ([], []), -pause

    @property
    def _is_decided(self) -> bool:
        """The holder's slowest step is left out, so that one stall cannot end a trial for it."""
        holder, challenger = self._seconds
        lead = 1 + DECISIVE_LEAD / len(holder)
        return fmean(challenger) > lead * fmean(holder) or (
            fmean(sorted(holder)[:-1]) > lead * fmean(challenger)
        )
