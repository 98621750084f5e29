"""Paired statistics: from matched figures of two arms to ratios, intervals and verdicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median, variance
from typing import Literal

from headrace.measure.records import Record

# The chance that a report on identical arms calls anything different, shared among its rows.
FALSE_ALARMS = 0.05

Verdict = Literal["better", "worse", "tie", "within noise", "not measured", "no verdict"]
Pair = tuple[float, float]


@dataclass(frozen=True)
class Metric(Record):
    name: str
    unit: str
    higher_is_better: bool


@dataclass(frozen=True)
class Sample:
    """One row's raw figures: (A, B) pairs, and null pairs that ran one arm twice."""

    case: str
    metric: Metric
    pairs: Sequence[Pair]
    null_pairs: Sequence[Pair]

    @property
    def usable(self) -> bool:
        return len(self.pairs) >= 2


@dataclass(frozen=True)
class Estimate(Record):
    a: float  # medians
    b: float
    ratio: float  # B over A: the geometric mean of the pairs' ratios
    low: float
    high: float
    noise: float  # the typical ratio between two identical runs, at least 1
    b_ahead: int


@dataclass(frozen=True)
class Finding(Record):
    case: str
    metric: Metric
    pairs: int
    null_pairs: int
    estimate: Estimate | None
    verdict: Verdict


def judge(
    samples: Sequence[Sample], *, pool_cases: bool = False, tie_margin: float = 0.0
) -> list[Finding]:
    """B differs from A where the interval excludes 1 and the ratio lies outside the noise band.
    Such a difference is a tie if it is no more than `tie_margin`.

    The intervals hold jointly (Bonferroni). Three pairs say next to nothing about their own
    spread, so with `pool_cases` a row borrows degrees of freedom from its metric's other cases.
    """
    usable = [sample for sample in samples if sample.usable]
    findings = []
    for sample in samples:
        estimate = None
        if sample.usable:
            pool = [s for s in usable if s.metric == sample.metric] if pool_cases else [sample]
            estimate = _estimate(sample, pool, FALSE_ALARMS / len(usable))
        counts = len(sample.pairs), len(sample.null_pairs)
        verdict = _verdict(estimate, sample.metric, tie_margin)
        findings.append(Finding(sample.case, sample.metric, *counts, estimate, verdict))
    return findings


def _estimate(sample: Sample, pool: Sequence[Sample], alpha: float) -> Estimate:
    logs = _log_ratios(sample.pairs)
    freedom = sum(len(other.pairs) - 1 for other in pool)
    pooled = sum(variance(_log_ratios(s.pairs)) * (len(s.pairs) - 1) for s in pool) / freedom
    # A row noisier than its neighbours keeps its own spread.
    error = math.sqrt(max(pooled, variance(logs)) / len(logs))
    centre, reach = fmean(logs), student_t(alpha, freedom) * error
    gaps = _log_ratios(sample.null_pairs)
    return Estimate(
        a=median(a for a, _ in sample.pairs),
        b=median(b for _, b in sample.pairs),
        ratio=math.exp(centre),
        low=math.exp(centre - reach),
        high=math.exp(centre + reach),
        noise=math.exp(math.sqrt(fmean(gap * gap for gap in gaps))),
        b_ahead=sum(log > 0 if sample.metric.higher_is_better else log < 0 for log in logs),
    )


def _verdict(estimate: Estimate | None, metric: Metric, tie_margin: float) -> Verdict:
    if estimate is None:
        return "not measured"
    if estimate.low <= 1 <= estimate.high or 1 / estimate.noise <= estimate.ratio <= estimate.noise:
        return "within noise"
    if max(estimate.ratio, 1 / estimate.ratio) <= 1 + tie_margin:
        return "tie"
    return "better" if (estimate.ratio > 1) == metric.higher_is_better else "worse"


def _log_ratios(pairs: Sequence[Pair]) -> list[float]:
    return [math.log(second / first) for first, second in pairs]


@cache
def student_t(alpha: float, freedom: int) -> float:
    """The t that Student's distribution exceeds in magnitude with probability `alpha`."""
    low, high = 0.0, math.pi / 2
    for _ in range(52):
        angle = (low + high) / 2
        if _central_mass(angle, freedom) < 1 - alpha:
            low = angle
        else:
            high = angle
    return math.sqrt(freedom) * math.tan(high)


def _central_mass(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) tan(angle)), by Abramowitz and Stegun's series 26.7.3 and 26.7.4."""
    odd = freedom % 2
    cosine = math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return (angle + series) * 2 / math.pi if odd else series
