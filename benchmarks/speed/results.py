"""The result file: every run that one machine made, in JSON with a version."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

import psutil

from benchmarks.speed.cells import Cell, Row
from headrace.measure.environment import Environment, describe_environment
from headrace.measure.records import EvidenceError, Record, decoder, encode

BOOT_TIME_JITTER = 60  # seconds, since it moves when the clock is set


@dataclass(frozen=True)
class Setup(Record):
    """Runs of a cell are pooled, and not made again, only while this stays the same."""

    row: Row
    build: str
    options: str
    file: str
    pose: str
    is_dry_run: bool


@dataclass(frozen=True)
class Figures(Record):
    """Lists have an entry for each repeat."""

    prefill_tok_s: list[float] = field(default_factory=list)
    decode_tok_s: list[float] = field(default_factory=list)
    append_s: list[float] = field(default_factory=list)
    hit_rate: dict[str, float] | None = None
    acceptance: float | None = None
    link_gb_s: float | None = None  # in a prefill, or for `plan` in a plain copy
    walked_ids_in_order: bool | None = None
    startup_s: float | None = None
    layers: int | None = None
    peak_ram_bytes: int | None = None
    peak_vram_bytes: int | None = None
    device_bytes_read: int | None = None  # since the process started
    version: str | None = None
    settings: dict[str, int] | None = None

    @classmethod
    def of(cls, answer: dict[str, Any]) -> Self:
        return cls(**{one.name: answer[one.name] for one in fields(cls) if one.name in answer})


@dataclass(frozen=True)
class Run(Record):
    engine: str
    cell: Cell
    round: int
    setup: Setup
    figures: Figures | None
    error: str | None = None


@dataclass(frozen=True)
class Results(Record):
    version: Literal[1]
    environment: Environment
    boot_time: float
    runs: list[Run]

    @classmethod
    def read(cls, path: Path) -> Self:
        return decoder(cls)(path.read_bytes(), str(path))

    @classmethod
    def resume(cls, path: Path) -> Self:
        before = cls.read(path) if path.exists() else None
        if before and abs(before.boot_time - psutil.boot_time()) > BOOT_TIME_JITTER:
            raise EvidenceError(f"{path} is from another machine or boot; name a new file.")
        # Several commands may fill one file, and each run has its own setup.
        environment = replace(describe_environment(), command="python -m benchmarks.speed")
        return cls(1, environment, psutil.boot_time(), before.runs if before else [])

    @property
    def code(self) -> str:
        return self.environment.versions["headrace code"]

    def of(self, engine: str, cell: Cell) -> list[Run]:
        return [run for run in self.runs if (run.engine, run.cell) == (engine, cell)]

    def has(self, engine: str, cell: Cell, round_: int, setup: Setup) -> bool:
        runs = self.of(engine, cell)
        return any(run.figures and (run.round, run.setup) == (round_, setup) for run in runs)

    def add(self, run: Run, path: Path) -> None:
        for old in self.of(run.engine, run.cell):
            if old.setup != run.setup or old.round == run.round:
                self.runs.remove(old)
        self.runs.append(run)
        unfinished = path.with_name(f"{path.name}.part")
        unfinished.write_bytes(encode(self, indent=1))
        unfinished.replace(path)
