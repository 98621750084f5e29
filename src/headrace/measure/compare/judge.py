"""Judging a comparison's raw runs: the identity gate first, then the paired figures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Literal

from headrace.measure.compare.observation import CaseResult, Observation, Trace, hash_ids
from headrace.measure.compare.records import ComparePlan, CompareRun, CompareTokens
from headrace.measure.paired import Metric, Sample, judge
from headrace.measure.schedule import Arm, Slot, balanced_order, pair_up, settle
from headrace.measure.summary import Assessment, Check, conclude
from headrace.measure.workload import Workload

_STARTUP = Metric("start-up", "s", higher_is_better=False)
_METRICS: dict[Metric, Callable[[Workload, CaseResult], float | None]] = {
    Metric("prefill", "tok/s", True): lambda w, r: w.sequences * w.prompt / r.timing.prefill_s,
    Metric("decode", "tok/s", True): lambda w, r: w.sequences * w.decode / r.timing.decode_s,
    Metric("prefill + decode", "s", False): lambda _, r: r.timing.prefill_s + r.timing.decode_s,
    Metric("peak RAM", "bytes", False): lambda _, r: r.peak_ram_bytes,
    Metric("peak GPU memory", "bytes", False): lambda _, r: r.peak_gpu_bytes,
}

Observed = list[tuple[Arm, Observation]]


@dataclass(frozen=True)
class Comparison:
    plan: ComparePlan
    tokens: CompareTokens
    kind: Literal["compare"] = "compare"

    def slots(self) -> Iterator[Slot]:
        """The check runs also compile kernels and fill the page cache for the timed ones."""
        yield from (Slot("A", "check"), Slot("B", "check"))
        for pair in range(self.plan.pairs):
            yield from (Slot(arm, "timed", pair) for arm in balanced_order(pair))

    def assess(self, runs: list[CompareRun]) -> Assessment:
        ledger = settle(self.slots(), runs, spare_runs=self.plan.pairs)
        checked = self._observed(ledger.stage("check"))
        timed = self._observed(ledger.stage("timed"))
        checks: list[Check] = []
        faults: list[str] = []
        if len(checked) == 2:
            (_, a), (_, b) = checked
            for index, case in enumerate(self.plan.cases):
                check = _identity(case, a.cases[index].trace, b.cases[index].trace)
                checks.append(check)
                if reason := self._gate_failure(case, check) or self._strays(index, a, timed):
                    faults.append(f"identity gate, {case}: {reason}")
        findings = judge(list(self._samples(timed)), tie_margin=self.plan.tie_margin)
        return conclude(ledger, faults, checks, findings, self.plan.tie_margin)

    def setup(self, runs: list[CompareRun]) -> list[tuple[str, str]]:
        plan = self.plan
        tolerance = plan.kl_tolerance
        return [
            ("A", plan.options_a or "default options"),
            ("B", plan.options_b or "default options"),
            ("Model", str(plan.model)),
            ("Work", "synthetic prompt + forced history, each run in a fresh process"),
            ("Gate", "identical logits" if tolerance is None else f"mean KL up to {tolerance:g}"),
        ]

    def _observed(self, runs: list[CompareRun]) -> Observed:
        observed = [(run.slot.arm, run.observation) for run in runs if run.observation]
        steps = [[len(c.timing.step_ends_s) - 1 for c in seen.cases] for _, seen in observed]
        if steps != [[case.decode for case in self.plan.cases]] * len(runs):
            raise ValueError("a run lacks some of the planned steps")
        return observed

    def _gate_failure(self, case: Workload, check: Check) -> str | None:
        planned, tolerance = case.sequences * (case.decode + 1), self.plan.kl_tolerance
        if check.tokens_compared != planned:
            return f"skipped: {check.tokens_compared} of {planned} tokens were compared"
        if tolerance is None:
            if check.tokens_agreeing == check.logit_hashes_agreeing == planned:
                return None
            return "the arms' logits differ; if only by rounding, state a --kl-tolerance"
        if check.mean_kl is None:
            return "skipped: the KL divergence was not measured"
        if check.mean_kl > tolerance:
            return f"the mean KL divergence of {check.mean_kl:.2g} exceeds {tolerance:g}"
        return None

    def _strays(self, index: int, checked: Observation, timed: Observed) -> str | None:
        trace = checked.cases[index].trace
        if self.plan.kl_tolerance is None and trace:
            expected = hash_ids(trace.argmax)
            if any(seen.cases[index].argmax_hash != expected for _, seen in timed):
                return "a timed run chose other tokens than the check did"
        return None

    def _samples(self, timed: Observed) -> Iterator[Sample]:
        for index, case in enumerate(self.plan.cases):
            for metric, read in _METRICS.items():
                figures = [(arm, read(case, seen.cases[index])) for arm, seen in timed]
                yield pair_up(str(case), metric, figures)
        yield pair_up("all", _STARTUP, [(arm, seen.startup_s) for arm, seen in timed])


def _identity(case: Workload, a: Trace | None, b: Trace | None) -> Check:
    if a is None or b is None:
        return Check(str(case), tokens_compared=0, tokens_agreeing=0)
    tokens = list(zip(chain(*a.argmax), chain(*b.argmax), strict=True))
    hashes = zip(chain(*a.logit_hashes), chain(*b.logit_hashes), strict=True)
    divergences = list(chain(*b.kl_from_a or ()))
    return Check(
        str(case),
        tokens_compared=len(tokens),
        tokens_agreeing=sum(ours == theirs for ours, theirs in tokens),
        logit_hashes_agreeing=sum(ours == theirs for ours, theirs in hashes),
        mean_kl=fmean(divergences) if tokens and len(divergences) == len(tokens) else None,
    )
