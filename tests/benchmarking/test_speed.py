"""The speed tables' command, as a dry run on a small model."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from support.synthetic import ROOT
from support.tiny_models import quick_model

from benchmarks.speed.cells import BASELINE, HEADRACE, LLAMA, ROWS, SUITES, Cell, in_order
from benchmarks.speed.jobs import Job, Task
from benchmarks.speed.processes import Runner
from benchmarks.speed.publish import publish
from benchmarks.speed.report import lines_of, problems
from benchmarks.speed.results import Figures, Results, Run, Setup
from benchmarks.speed.session import loads
from headrace.errors import HeadraceError

WORKER = """
import time
from benchmarks.speed.jobs import Job
for task in Job.read().tasks:
    time.sleep(60 * (task.cell.row == "hangs"))
    assert task.cell.row != "fails", "no such luck"
    task.answer()
"""


def test_a_dry_run_is_saved_and_resumed(tmp_path):
    model, path = quick_model(tmp_path, "qwen35moe"), tmp_path / "results.json"
    command = [
        sys.executable,
        "-m",
        "benchmarks.speed",
        "gpu",
        path,
        "--dry-run=128",
        "--threads=1",
    ]
    command += [f"--file=yardstick={model}", "--models=yardstick", "--budgets=none", "--rows"]
    rows = "1k", "1k-sampled", "append-300", "x8-http-top-p"
    first = subprocess.run([*command, *rows], cwd=ROOT, capture_output=True, text=True)
    runs = Results.read(path).runs
    assert [run.error for run in runs] == [None] * 6
    assert {run.cell.row for run in runs if run.engine == HEADRACE} == set(rows)
    (appends,) = (run.figures.append_s for run in runs if run.cell.row == "append-300")
    assert len(appends) == 10
    # Random weights do not count upwards.
    assert first.returncode == 1 and first.stdout.count("headrace: ids out of order") == 2

    again = subprocess.run([*command, "append-*0", "--rounds=1"], cwd=ROOT, capture_output=True)
    assert again.returncode == 0
    assert Results.read(path).runs[:6] == runs
    assert [run.cell.row for run in Results.read(path).runs[6:]] == ["append-30", "append-100"]


def test_the_quick_suite_needs_four_loads_and_alternates():
    def order(round_):
        found = loads(in_order(SUITES["quick"]), (HEADRACE, BASELINE), round_)
        return [(load.engine, *map(str, cells)) for load, cells in found.items()]

    ours, theirs = order(0)[::2], order(0)[1::2]
    assert [len(load) - 1 for load in ours] == [4, 2, 1, 2]
    assert theirs == [(BASELINE, *cells) for _, *cells in ours]
    assert (order(1)[::2], order(1)[1::2]) == (theirs, ours)


def outcomes(tmp_path, *rows, timeout):
    tasks = [Task(Cell("yardstick", "none", row), ROWS["1k"], {}, []) for row in rows]
    runner = Runner(tmp_path / "log", timeout, time.monotonic() + 100)
    answers = runner.answers([sys.executable, "-c", WORKER], {}, Job("", tasks, 1))
    return [one["row"] if isinstance(one, dict) else str(one) for _, one in answers]


def test_a_failure_costs_only_its_own_task(tmp_path):
    failure = "exit status 1: AssertionError: no such luck"
    assert outcomes(tmp_path, "a", "fails", "b", timeout=50) == ["a", failure, "b"]
    assert outcomes(tmp_path, "fails", "fails", "b", timeout=50) == [failure] * 3
    assert outcomes(tmp_path, "hangs", timeout=0.2) == ["timed out"]


def run_of(engine, cell, decode, round_=0, **figures):
    setup = Setup(ROWS[cell.row], "code", "", "", "", is_dry_run=False)
    return Run(engine, cell, round_, setup, Figures([1, 2000], [1, *decode], **figures))


def test_rounds_are_pooled_until_the_code_changes(tmp_path):
    cell, path = Cell("yardstick", "8GiB", "1k"), tmp_path / "results.json"
    results = Results.resume(path)
    results.add(run_of(HEADRACE, cell, [100, 110]), path)
    results.add(later := run_of(HEADRACE, cell, [300], round_=1), path)
    decode, _ = lines_of([(cell, results)])
    assert decode.value() == 110
    results.add(replace(later, setup=replace(later.setup, build="other code")), path)
    assert decode.value() == 300

    path.write_text(json.dumps(json.loads(path.read_text()) | {"boot_time": 0}))
    with pytest.raises(HeadraceError, match="another machine"):
        Results.resume(path)


def test_a_prefill_is_the_better_of_the_two_rows_that_time_it(tmp_path):
    results = Results.resume(tmp_path / "results.json")
    cells = [Cell("yardstick", "8GiB", row) for row in ("1k", "1k-sampled")]
    for cell, ours, theirs in zip(cells, (900, 800), (200, 300), strict=True):
        for engine, speed in (HEADRACE, ours), (LLAMA, theirs):
            run = run_of(engine, cell, [1])
            results.runs.append(replace(run, figures=Figures([1, speed], [1, 1])))
    *_, prefill = lines_of((cell, results) for cell in cells)
    assert (prefill.value(), prefill.value(LLAMA)) == (900, 300)


def test_a_broken_budget_is_a_problem():
    run = run_of(HEADRACE, Cell("yardstick", "8GiB", "1k"), [1], peak_vram_bytes=8193 << 20)
    assert problems(run) == ["1MiB over budget"]


def copy_pages(root):
    shutil.copy(ROOT / "README.md", root)
    shutil.copytree(ROOT / "docs", root / "docs")


def publish_made_up(cells, root):
    copy_pages(root)
    path, results = root / "results.json", Results.resume(root / "results.json")
    for cell in cells:
        results.runs.extend([run_of(HEADRACE, cell, [321]), run_of(LLAMA, cell, [107])])
    results.add(results.runs[-1], path)
    publish([path], root)


def test_publishing_the_cpus_figures_leaves_the_gpus(tmp_path):
    publish_made_up(SUITES["cpu"], tmp_path)
    before, after = ((root / "README.md").read_text() for root in (ROOT, tmp_path))
    assert after.count("| 321    | 3.00x ") == 2
    assert after.split("/speed -->")[0] == before.split("/speed -->")[0]


def test_publishing_fills_every_table_and_keeps_the_rest(tmp_path):
    publish_made_up([*SUITES["gpu"], *SUITES["cpu"]], tmp_path)

    before, after = ((root / "README.md").read_text() for root in (ROOT, tmp_path))
    assert after.count("| 321    | 3.00x ") == 6
    assert after.split("<!-- speed")[0] == before.split("<!-- speed")[0]
    assert after.split("/speed -->")[-1] == before.split("/speed -->")[-1]
    assert (tmp_path / "docs/speed.svg").read_text().count(">321<") == 3
    tables = (tmp_path / "docs/performance.md").read_text().split("<!-- speed")[1:]
    assert ["| 321 " in table.partition("/speed -->")[0] for table in tables] == [True] * 5


def test_the_published_figures_are_those_of_the_result_files(tmp_path):
    copy_pages(tmp_path)
    publish(sorted((ROOT / "benchmarks/results").glob("*.json")), tmp_path)
    for page in "README.md", "docs/performance.md", "docs/performance-cpu.md", "docs/speed.svg":
        assert (tmp_path / page).read_text() == (ROOT / page).read_text(), page
