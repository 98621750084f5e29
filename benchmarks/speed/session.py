"""Measuring cells: which engine goes when, and which tasks share a load."""

import os
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_cache_path

from benchmarks.speed.cells import BASELINE, BUDGETS, HEADRACE, LLAMA, MODELS, PLAN, ROWS, Cell, Row
from benchmarks.speed.jobs import Ids, Job, Task, as_flags
from benchmarks.speed.model_files import ModelFile, file_name, synthetic_model
from benchmarks.speed.processes import Runner, StepError, leaving_free
from benchmarks.speed.report import progress_line
from benchmarks.speed.results import Figures, Results, Run, Setup
from benchmarks.synthetic import walk
from headrace.errors import HeadraceError
from headrace.measure.scrub import scrub
from headrace.measure.workload import FIRST_ID, Workload
from headrace.platform.disks import evict_from_page_cache
from headrace.platform.processors import usable_processors

WALK_END = walk.START + walk.LENGTH
LEAST_APPENDS = 10  # each is brief and noisy, and llama.cpp's first two are slow
ERROR_CHARACTERS = 300  # the log has the rest
WORKERS = {
    HEADRACE: "benchmarks.speed.workers.engine",
    LLAMA: "benchmarks.llama.speed",
    BASELINE: "benchmarks.speed.workers.baseline",
    PLAN: "benchmarks.speed.workers.estimate",
}
SERVER_WORKER = "benchmarks.speed.workers.server"


class Load(NamedTuple):
    """Tasks share a process if they have this in common."""

    engine: str
    worker: str
    plan: object


def by_file(cells: Iterable[Cell]) -> list[list[Cell]]:
    """Models are measured one at a time, since together they may not fit the memory."""
    groups = defaultdict(list)
    for cell in cells:
        groups[cell.model, ROWS[cell.row].mtp].append(cell)
    return list(groups.values())


def load_of(engine: str, cell: Cell) -> Load:
    row, budget, worker = ROWS[cell.row], BUDGETS[cell.budget], WORKERS[engine]
    if engine == PLAN:
        return Load(engine, worker, budget.device)
    if engine == LLAMA:
        caches_experts = budget.vram and not MODELS[cell.model].is_dense
        return Load(engine, worker, None if caches_experts else cell.budget)
    # Under a budget, room for more sequences or tokens costs expert slots.
    room = (row.sequences, row.context) if budget.vram else None
    plan = cell.budget, room, row.cpu_share, engine == BASELINE and bool(row.append)
    return Load(engine, SERVER_WORKER if row.request else worker, plan)


def loads(cells: Iterable[Cell], engines: Iterable[str], round_: int) -> dict[Load, list[Cell]]:
    """In the order in which they run. Every other round reverses the engines, so drift cancels."""
    found = defaultdict(list)
    for cell in cells:
        for engine in cell.engines()[:: -1 if round_ % 2 else 1]:
            if engine in engines and not (engine == PLAN and round_):
                found[load_of(engine, cell)].append(cell)
    return found


def ids_for(row: Row, repeats: int, vocabulary: int) -> list[Ids]:
    """A prompt that is longer than the walk goes round it."""
    end = min(vocabulary, WALK_END)
    if row.append:  # each length appends ids that no other has used
        repeats = max(repeats, LEAST_APPENDS)
        first = FIRST_ID + 5 * repeats * row.append
        return [Workload(row.prompt, repeats * row.append).ids(0, end, first)]
    return [Workload(row.prompt, row.decode, row.sequences).ids(n, end) for n in range(repeats)]


@dataclass(frozen=True)
class Session:
    args: Namespace
    engines: list[str]
    results: Results
    runner: Runner

    def measure(self, cells: list[Cell]) -> None:
        """The cells are of one file, which is opened only if something is left to do."""
        with ExitStack() as files:
            model: ModelFile | StepError | None = None
            for round_, load, left in self._undone(cells):
                if self.runner.seconds_left <= 0:
                    return
                model = model or self._open(cells[0], files)
                for cell, answer in self._answers(load, left, model):
                    outcome = answer, None
                    if isinstance(answer, StepError):
                        outcome = None, scrub(str(answer))[:ERROR_CHARACTERS]
                    run = Run(load.engine, cell, round_, self._setup(load.engine, cell), *outcome)
                    self.results.add(run, self.args.results)
                    print(progress_line(run), flush=True)

    def missing(self, cells: list[Cell]) -> int:
        return sum(len(left) for _, _, left in self._undone(cells))

    def _undone(self, cells: list[Cell]) -> Iterator[tuple[int, Load, list[Cell]]]:
        has = self.results.has
        for round_ in range(self.args.rounds):
            for load, sharing in loads(cells, self.engines, round_).items():
                engine = load.engine
                if left := [
                    c for c in sharing if not has(engine, c, round_, self._setup(engine, c))
                ]:
                    yield round_, load, left

    def _open(self, cell: Cell, files: ExitStack) -> ModelFile | StepError:
        args, mtp = self.args, ROWS[cell.row].mtp
        layers = args.layers.get(cell.model)
        try:
            if given := args.file.get(file_name(cell.model, mtp)):
                return ModelFile.open(Path(given).resolve())
            made = synthetic_model(cell.model, mtp, layers, args.folder, args.keep, self.runner)
            return ModelFile.open(files.enter_context(made))
        except (StepError, HeadraceError) as error:
            return StepError(error)

    def _answers(
        self, load: Load, cells: list[Cell], model: ModelFile | StepError
    ) -> Iterator[tuple[Cell, Figures | StepError]]:
        if isinstance(model, StepError):
            yield from ((cell, model) for cell in cells)
            return
        args, engine = self.args, load.engine
        tasks = [
            Task(
                cell, row, self._options(engine, cell), ids_for(row, args.repeats, model.vocabulary)
            )
            for cell, row in zip(cells, map(self._row, cells), strict=True)
        ]
        checkout = str(args.baseline) if engine == BASELINE else ""
        job = Job(str(model.path), tasks, args.repeats, self._more_options(engine), checkout)
        python = {LLAMA: args.llama, BASELINE: args.baseline_python}.get(engine, sys.executable)
        answers = self.runner.answers([python, "-m", load.worker], self._environment(engine), job)
        if free_ram := BUDGETS[cells[0].budget].free_ram:
            for file in model.weight_files:
                evict_from_page_cache(file)
            try:
                with nullcontext() if args.dry_run else leaving_free(free_ram):
                    answers = list(answers)
            except StepError as error:
                answers = [(task, error) for task in tasks]
        for task, answer in answers:
            failed = isinstance(answer, StepError)
            yield task.cell, answer if failed else Figures.of(answer | {"layers": model.layers})

    def _row(self, cell: Cell) -> Row:
        return ROWS[cell.row].sized(MODELS[cell.model], self.args.dry_run or 1)

    def _options(self, engine: str, cell: Cell) -> dict[str, Any]:
        row, budget, args = ROWS[cell.row], BUDGETS[cell.budget], self.args
        options = {
            "device": "cpu" if args.dry_run else budget.device,
            "vram": None if args.dry_run else budget.vram,
            "ram": budget.ram,
            "threads": args.threads
            or (usable_processors().useful_threads if engine == LLAMA else None),
            "cpu_share": row.cpu_share,
            "speculate": "auto" if row.mtp else None,
            **MODELS[cell.model].options,
        }
        return {name: value for name, value in options.items() if value is not None}

    def _more_options(self, engine: str) -> str:
        return self.args.options if engine in (HEADRACE, PLAN) else ""

    def _environment(self, engine: str) -> dict[str, str]:
        if engine == LLAMA:
            return {"GGML_NO_BACKTRACE": "1"}  # so that the last line says why it stopped
        if engine != BASELINE:
            return {}
        paths = str(self.args.baseline / "src"), os.environ.get("PYTHONPATH")
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "XDG_CACHE_HOME": str(user_cache_path("headrace") / BASELINE),  # its own calibrations
        }

    def _setup(self, engine: str, cell: Cell) -> Setup:
        args = self.args
        builds = {LLAMA: "", BASELINE: args.baseline and args.baseline.name}
        options = [*as_flags(self._options(engine, cell)), self._more_options(engine)]
        given = args.file.get(file_name(cell.model, ROWS[cell.row].mtp))
        return Setup(
            self._row(cell),
            builds.get(engine, self.results.code),
            scrub(" ".join(options).strip()),
            Path(given).name if given else f"{args.layers.get(cell.model, 'all')} layers",
            os.environ.get("POSE", ""),
            bool(args.dry_run),
        )
