"""What a bundle concludes. Everything here is recomputed from the plan and the raw runs."""

from dataclasses import dataclass, replace

from headrace.measure.paired import Finding
from headrace.measure.records import Record
from headrace.measure.schedule import Ledger, RunT, Slot


@dataclass(frozen=True)
class Check(Record):
    """The correctness check of one arm, against the other arm or against goldens."""

    subject: str
    tokens_compared: int
    tokens_agreeing: int
    logit_hashes_agreeing: int | None = None
    mean_kl: float | None = None
    goldens_cover_checkpoint: bool | None = None


@dataclass(frozen=True)
class Summary(Record):
    valid: bool
    problems: list[str]
    void_runs: list[str]
    checks: list[Check]
    findings: list[Finding]
    tie_margin: float = 0.0

    @property
    def losses(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == "worse"]


@dataclass(frozen=True)
class Assessment:
    summary: Summary
    next_slot: Slot | None  # None once the work is done, or beyond saving


def conclude(
    ledger: Ledger[RunT],
    faults: list[str],
    checks: list[Check],
    findings: list[Finding],
    tie_margin: float = 0.0,
) -> Assessment:
    """Invalid evidence keeps its figures and loses its verdicts."""
    faults = [ledger.fault, *faults] if ledger.fault else faults
    next_slot = None if faults else ledger.pending
    problems = [f"unfinished: the runs stop before {next_slot}"] if next_slot else faults
    if problems:
        findings = [replace(f, verdict="no verdict") if f.estimate else f for f in findings]
    summary = Summary(not problems, problems, ledger.void, checks, findings, tie_margin)
    return Assessment(summary, next_slot)
