"""What a comparison stores."""

from dataclasses import dataclass

from headrace.measure.compare.observation import Observation, Rows
from headrace.measure.environment import Fingerprint
from headrace.measure.records import Record
from headrace.measure.schedule import Run
from headrace.measure.workload import Workload


@dataclass(frozen=True)
class ComparePlan(Record):
    model: Fingerprint
    options_a: str
    options_b: str
    cases: list[Workload]  # every process runs them all, in this order
    warm_up: Workload
    pairs: int
    kl_tolerance: float | None  # None demands identical logits
    tie_margin: float = 0.0


@dataclass(frozen=True)
class CompareTokens(Record):
    """A row is one sequence's prompt, followed by its forced history."""

    cases: list[Rows]
    warm_up: Rows


@dataclass(frozen=True)
class CompareRun(Run):
    observation: Observation | None
