"""How many drafts are worth verifying, judged from measured acceptance and step times.

Each batch size has a length in use. The other lengths, none included, are tried for single steps,
and what those steps lose is paid for from a small share of the time. Costs are kept as ratios
between steps that ran one after the other, so a growing context or a busy machine cancels out.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from statistics import fmean, median, stdev
from typing import NamedTuple

_TRIAL_SHARE = 0.005  # of the time
_MOST_SAVED_STEPS = 3
_STEPS_BEFORE_A_TRIAL = 3
_STEPS_COMPARED_WITH = 8
_MOST_STEPS_WITHOUT_A_TRIAL = 16  # of a plain step, whatever it costs, while drafts are in use
_TRIALS_BEFORE_USE = 2
_LEAST_GAIN = 1.03  # of each draft, so that a close call goes to the shorter length
_OUTLIER = 2  # times what was expected, such as a step in which the process was paused
# Until they are measured, and how many observations each running mean reflects.
_ASSUMED_CHANCE, _ASSUMED_DRAFTS, _DRAFTS_REMEMBERED = 0.7, 4, 40
_ASSUMED_COST, _TRIALS_REMEMBERED = 0.35, 6  # of each draft, beside a plain step


class Batch(NamedTuple):
    sequences: int
    drafting: int  # those of them that take drafts


@dataclass(slots=True)
class _Mean:
    value: float
    memory: int
    count: int = 0

    def add(self, observed: float) -> None:
        self.count += 1
        self.value += (observed - self.value) / min(self.count, self.memory)


@dataclass(slots=True)
class _Length:
    cost: _Mean  # of a step, with its drafting
    shares: list[float]  # of the sequences that had room for a first draft, a second, and so on
    tried: int = 0  # the number of its latest trial


@dataclass(slots=True)
class _Table:
    lengths: list[_Length]
    in_use: int = 0
    noise: float = 0.0  # a step's relative deviation
    units: deque[float] = field(default_factory=lambda: deque(maxlen=_STEPS_COMPARED_WITH))

    def measure_unit(self) -> float:
        """The seconds that a cost of 1 has stood for of late."""
        most = _OUTLIER * median(self.units)
        units = [min(unit, most) for unit in self.units]
        mean = fmean(units)
        self.noise += 0.5 * (stdev(units) / mean - self.noise)
        return mean

    def doubt(self, index: int) -> float:
        """By how much a length must seem faster, to be believed."""
        trials = min(self.lengths[index].cost.count, _TRIALS_REMEMBERED)
        least = _LEAST_GAIN**index
        if index in (0, self.in_use) or (index < self.in_use and trials):
            return least
        return least + self.noise / math.sqrt(trials) if trials >= _TRIALS_BEFORE_USE else math.inf


class DraftLength:
    def __init__(self, most: int) -> None:
        self._chances = [
            _Mean(_ASSUMED_CHANCE, _DRAFTS_REMEMBERED, _ASSUMED_DRAFTS) for _ in range(most)
        ]
        self._tables: dict[Batch, _Table] = {}
        self._batch: Batch | None = None
        self._steps_since_trial = 0
        self._trials = 0
        self._saved_steps = float(_MOST_SAVED_STEPS)  # the time that trials may still lose

    def choose(self, batch: Batch) -> int:
        table = self._table(batch)
        speeds = self._speeds(table)
        table.in_use = max(range(len(speeds)), key=lambda index: speeds[index] / table.doubt(index))
        if table.in_use and self._steps_since_trial >= _MOST_STEPS_WITHOUT_A_TRIAL:
            self._steps_since_trial = 0
            return 0
        if self._steps_since_trial < _STEPS_BEFORE_A_TRIAL or self._saved_steps <= 0:
            return table.in_use

        def urgency(index: int) -> tuple[bool, int]:
            return speeds[index] > speeds[table.in_use] * _LEAST_GAIN, -table.lengths[index].tried

        trial = max((index for index in range(len(speeds)) if index != table.in_use), key=urgency)
        self._steps_since_trial = 0
        self._trials = table.lengths[trial].tried = self._trials + 1
        return trial

    def record_drafts(self, drafted: int, accepted: int) -> None:
        """Of one sequence in one step."""
        for depth in range(min(drafted, accepted + 1)):
            self._chances[depth].add(depth < accepted)

    def record_step(
        self, batch: Batch, chosen: int, drafted: Sequence[int], accepted: int, seconds: float
    ) -> None:
        """A step that did nothing but decode. `drafted` has each drafting sequence's count."""
        table = self._table(batch)
        length = table.lengths[chosen]
        length.shares = [
            sum(count > depth for count in drafted) / batch.sequences for depth in range(chosen)
        ]
        if chosen == table.in_use:
            table.units.append(seconds / length.cost.value)
            self._steps_since_trial += 1
            saved = _TRIAL_SHARE
        elif len(table.units) >= _STEPS_BEFORE_A_TRIAL:
            cost = min(seconds / table.measure_unit(), _OUTLIER * length.cost.value)
            length.cost.add(cost)
            otherwise = (1 + accepted / batch.sequences) / self._speeds(table)[table.in_use]
            saved = (otherwise - cost) / table.lengths[table.in_use].cost.value
            if not chosen and self._saved_steps <= 0:
                saved = 0  # or the debt could grow for as long as drafts are in use
        else:
            return
        self._saved_steps = min(self._saved_steps + saved, _MOST_SAVED_STEPS)

    def _speeds(self, table: _Table) -> list[float]:
        """For each length, a sequence's expected tokens over the step's cost."""
        reached = [*accumulate((chance.value for chance in self._chances), mul)]
        return [
            (1 + sum(map(mul, length.shares, reached))) / length.cost.value
            for length in table.lengths
        ]

    def _table(self, batch: Batch) -> _Table:
        if batch not in self._tables:
            self._tables[batch] = self._guess_table(batch)
        if batch != self._batch:
            self._batch, self._steps_since_trial = batch, 0
            self._tables[batch].units.clear()
        return self._tables[batch]

    def _guess_table(self, batch: Batch) -> _Table:
        """From the nearest size, if that is within a factor of two."""
        costs, in_use = [1 + _ASSUMED_COST * count for count in range(len(self._chances) + 1)], 0
        near = [other for other in self._tables if 0.5 < other.sequences / batch.sequences < 2]
        if near:
            like = self._tables[min(near, key=lambda other: abs(other.sequences - batch.sequences))]
            costs, in_use = [length.cost.value for length in like.lengths], like.in_use
        share = batch.drafting / batch.sequences
        lengths = [
            _Length(_Mean(cost, _TRIALS_REMEMBERED), [share] * count)
            for count, cost in enumerate(costs)
        ]
        return _Table(lengths, in_use)
