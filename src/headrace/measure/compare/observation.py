"""What one process of a comparison is told, and what it reports."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from headrace.measure.records import Record
from headrace.measure.timing import Timing
from headrace.measure.workload import Workload
from headrace.planner import EngineArgs
from headrace.platform.memory import ProcessMemory

Rows = list[list[int]]


@dataclass(frozen=True)
class Job:
    model: Path
    engine_args: EngineArgs
    cases: list[tuple[Workload, Rows]]
    warm_up: tuple[Workload, Rows]
    trace: bool = False
    save_logits: Path | None = None
    compare_logits: Path | None = None


@dataclass(frozen=True)
class Trace(Record):
    """The identity gate's raw figures, by sequence and then step."""

    argmax: Rows
    logit_hashes: list[list[str]]
    kl_from_a: list[list[float]] | None


@dataclass(frozen=True)
class CaseResult(Record):
    """Peaks are the process's so far; `memory` is what it held when the case ended."""

    timing: Timing
    peak_ram_bytes: int
    peak_gpu_bytes: int | None
    memory: ProcessMemory
    argmax_hash: str
    trace: Trace | None


@dataclass(frozen=True)
class Observation(Record):
    startup_s: float | None
    cases: list[CaseResult]


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def hash_ids(rows: Rows) -> str:
    return short_hash(repr(rows).encode())
