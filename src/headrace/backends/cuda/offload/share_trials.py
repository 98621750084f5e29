"""Checking the calibrated CPU share against real steps, since other programs take cores too."""

STEPS_BETWEEN_TRIALS = 256
COLD_STEPS = 4  # before the first trial
STEPS_BEFORE_A_RETRIAL = 16  # when the calibrated share has just lost, perhaps to one stall
MOST_PAIRS, LEAST_PAIRS = 16, 3
# The other share must save this much. Steps in a trial share one cache, which flatters the CPU.
CLEARLY_FASTER = 0.92
HOPELESS = 1.5


class ShareTrials:
    """Now and then two shares take turns, step by step, and the faster one stays.

    It compares sums, because a busy machine makes a few steps very slow.
    """

    def __init__(self, share: float, rival: float) -> None:
        self._calibrated, self._shares = share, [share, rival]
        self._seconds = [0.0, 0.0]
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
            self._seconds[self._turn] += seconds
        self._steps += 1
        pairs, odd = divmod(self._steps, 2)
        if odd or pairs < LEAST_PAIRS:
            return
        ratio = self._seconds[1] / self._seconds[0]
        if pairs < MOST_PAIRS and ratio < HOPELESS:
            return
        pause = STEPS_BETWEEN_TRIALS
        if ratio < CLEARLY_FASTER:
            if self.winner == self._calibrated:
                pause = STEPS_BEFORE_A_RETRIAL
            self._shares.reverse()
        self._seconds, self._steps = [0.0, 0.0], -pause
