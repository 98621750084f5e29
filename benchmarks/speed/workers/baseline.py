"""The 0.1.0 release, through its own table's script, or for appends through its `LLM`."""

import importlib
import shlex
import sys
from argparse import Namespace
from pathlib import Path

import headrace
from benchmarks.speed.jobs import Job, as_flags


def run_its_script(job: Job) -> None:
    """The script answers for each row itself."""
    sys.path.append(str(Path(job.checkout, "benchmarks")))
    script, options = importlib.import_module("gpu_table"), job.options
    for task in job.tasks:
        row = task.row
        script.ROWS[task.cell.row] = script.Workload(row.prompt, row.decode, row.sequences)
    rows = script.Job(str(options.pop("vram", "none")), tuple(task.cell.row for task in job.tasks))
    flags = shlex.join(as_flags(options))
    script.measure(rows, Namespace(model=job.path, options=flags, shrink=1, repeats=job.repeats))


def time_appends(job: Job) -> None:
    with headrace.LLM(job.path, **job.options) as llm:
        for task in job.tasks:
            seconds = []
            for cached, appended in task.chats():
                for prompt in cached, cached + appended:
                    stats = llm.generate(prompt, max_tokens=1, temperature=0).stats
                seconds.append(stats.queue_seconds + stats.prefill_seconds)
            task.answer(append_s=seconds)


def main() -> None:
    job = Job.read()
    job.require_checkout(headrace.__file__)
    (time_appends if job.tasks[0].row.append else run_its_script)(job)


if __name__ == "__main__":
    main()
