"""Measure Headrace, in turns with llama.cpp and an earlier release, and print the table.

    quick    the yardstick's greedy cells: three budgets, two prompts, and batches
    gpu      those, and sampling, the server, MTP, appends, long contexts and other models
    cpu      Granite in memory, and the yardstick from disk

Each result is saved as soon as it is known, and one that the file holds is not measured again.
The exit status is 1 if a run is missing, failed, left the ids' order or broke its budget.
"""

import argparse
import fnmatch
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.speed.cells import (
    BASELINE,
    BUDGETS,
    HEADRACE,
    LLAMA,
    MODELS,
    PLAN,
    ROWS,
    SUITES,
    Cell,
    in_order,
)
from benchmarks.speed.processes import Runner
from benchmarks.speed.report import lines_of, markdown, problems
from benchmarks.speed.results import Results
from benchmarks.speed.session import Session, by_file, loads
from headrace.errors import HeadraceError


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return number


def by_model(kind: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def setting(text: str) -> tuple[str, Any]:
        name, _, value = text.partition("=")
        if name.removesuffix("-mtp") not in MODELS or not value:
            raise argparse.ArgumentTypeError(f"write MODEL=VALUE, for {', '.join(MODELS)}")
        return name, kind(value)

    return setting


def program(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return os.path.abspath(found)  # a virtual environment's link must not be followed


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", choices=SUITES)
    add("results", type=Path, help="a JSON file, and beside it a .log")
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--budgets", nargs="+", choices=BUDGETS, default=BUDGETS)
    add("--rows", nargs="+", default=["*"], metavar="ROW", help="names, or patterns as 'append-*'")
    add("--list", action="store_true", help="show each load and its cells, and measure nothing")
    add("--llama", type=program, metavar="PYTHON", help="one that has llama-cpp-python")
    add("--baseline", type=Path, metavar="DIR", help="a built checkout of the 0.1.0 release")
    add("--baseline-python", type=program, default=sys.executable, metavar="PYTHON")
    add("--rounds", type=positive, default=1, help="turns for each engine")
    add("--repeats", type=positive, default=3, help="in a turn; the first warms the caches")
    add("--threads", type=positive, help="for every engine")
    add("--options", default="", help="more engine options for this checkout, as one string")
    add("--folder", type=Path, default=Path(tempfile.gettempdir()), help="for synthetic models")
    add("--keep", action="store_true", help="do not delete the models that were written")
    settings = {"action": "append", "default": []}
    add("--file", type=by_model(str), metavar="MODEL=PATH", help="a file to use", **settings)
    add("--layers", type=by_model(positive), metavar="MODEL=N", help="cut a model", **settings)
    add("--timeout", type=positive, default=150, help="seconds for a load and a row")
    add("--stop-after", type=positive, default=math.inf, metavar="SECONDS")
    add("--dry-run", type=positive, metavar="N", help="on the CPU, with every length divided by N")
    args = parser.parse_args()
    args.file, args.layers, args.folder = dict(args.file), dict(args.layers), args.folder.resolve()
    args.baseline = args.baseline and args.baseline.resolve()
    if args.baseline and not (args.baseline / "benchmarks/gpu_table.py").exists():
        parser.error(f"{args.baseline} is not a checkout of the 0.1.0 release")
    if unknown := [pattern for pattern in args.rows if not fnmatch.filter(ROWS, pattern)]:
        parser.error(f"no row is called {unknown[0]}; there are {', '.join(ROWS)}")
    return args


def chosen_cells(args: argparse.Namespace) -> list[Cell]:
    rows = {row for pattern in args.rows for row in fnmatch.filter(ROWS, pattern)}
    return in_order(
        cell
        for cell in SUITES[args.suite]
        if cell.model in args.models and cell.budget in args.budgets and cell.row in rows
    )


def main() -> int:
    args = parse_arguments()
    if not (cells := chosen_cells(args)):
        raise SystemExit(f"The {args.suite} suite has no such cell; --list shows those it has.")
    engines = [HEADRACE, PLAN, *[LLAMA] * bool(args.llama), *[BASELINE] * bool(args.baseline)]
    if args.list:
        for group in by_file(cells):
            for load, sharing in loads(group, engines, 0).items():
                print(f"{load.engine}: {', '.join(map(str, sharing))}")
        return 0
    args.results.parent.mkdir(parents=True, exist_ok=True)
    results, log = Results.resume(args.results), args.results.with_suffix(".log")
    runner = Runner(log, args.timeout, time.monotonic() + args.stop_after)
    session = Session(args, engines, results, runner)
    for group in by_file(cells):
        session.measure(group)
    if lines := lines_of((cell, results) for cell in cells):
        print(f"\n{markdown(lines, engines)}")
    if missing := session.missing(cells):
        print(f"\n{missing} runs are missing. See {log}, or run this again.")
    return int(missing > 0 or any(problems(run) for line in lines for run in line.runs))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except HeadraceError as error:
        sys.exit(str(error))
