#!/usr/bin/env python3
"""Reproduce the GPU speed table on the synthetic model that make_model.py writes.

    python benchmarks/gpu_table.py yardstick.gguf --out results/
    python benchmarks/gpu_table.py yardstick.gguf --budgets 8GiB --rows 1k --options="--cpu-share 0"

Rows that need the same memory plan share a process and a load. Each figure is the median of the
warm repeats, and is printed and saved as soon as it is known. The exit status is 1 if a row
failed, left the ids' order or broke its budget.
"""

import argparse
import json
import subprocess
import sys
import threading
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import load
from headrace.errors import HeadraceError
from headrace.measure.bench import bench, warm
from headrace.measure.tables import figure, shares, table
from headrace.measure.timing import seconds_to_first_token
from headrace.measure.workload import Workload
from headrace.sizes import parse_size

BUDGETS = ("none", "16GiB", "8GiB")
CONTEXT, WIDE_CONTEXT = 32768, 49152
ROWS = {
    "1k": Workload(1024, 256),
    "16k": Workload(16384, 96),
    "x4": Workload(1024, 256, 4),
    "x8": Workload(1024, 256, 8),
    "x32": Workload(1024, 256, 32),
}
# Tokens per second on one H100: (our target, llama.cpp f5e6915c2 as llama_peer.py times it).
FIGURES = {
    ("1k", "decode"): {"none": (400, 222), "16GiB": (300, 158), "8GiB": (180, 105)},
    ("16k", "decode"): {"none": (360, 210), "16GiB": (260, 145), "8GiB": (160, 95)},
    ("1k", "prefill"): {"none": (14000, 9800), "16GiB": (4400, 2930), "8GiB": (2700, 2140)},
    ("16k", "prefill"): {"none": (20000, 12400), "16GiB": (14000, 5540), "8GiB": (12000, 5040)},
    ("x4", "decode"): {"16GiB": (550, 338)},
    ("x8", "decode"): {"none": (1400, 858)},
    ("x32", "decode"): {"none": (2700, 1370)},
}
COLUMNS = (
    "Work", "Budget", "tok/s", "vs llama.cpp", "vs target", "Decode's experts from",
    "Peak GPU", "Peak RAM", "Start-up", "Ids in order",
)  # fmt: skip

Result = dict[str, Any]


@dataclass(frozen=True)
class Job:
    budget: str
    rows: tuple[str, ...]


def plan_jobs(budgets: list[str], rows: list[str]) -> list[Job]:
    """Under a budget, room for more sequences costs expert slots, so it needs its own load."""
    jobs = []
    for budget in budgets:
        wanted = [row for row in ROWS if row in rows and budget in FIGURES[row, "decode"]]
        plans = groupby(wanted, lambda row, b=budget: b == "none" or ROWS[row].sequences)
        jobs += [Job(budget, tuple(group)) for _, group in plans]
    return jobs


def measure(job: Job, args: argparse.Namespace) -> None:
    """In the child process: load once, and print a JSON line for each row."""
    sequences = max(ROWS[row].sequences for row in job.rows)
    engine_args = parse_engine_options(args.options)
    context = engine_args.context or (WIDE_CONTEXT if sequences > 8 else CONTEXT)
    engine_args = replace(engine_args, sequences=sequences, context=context)
    if engine_args.device != "cpu":
        vram = None if job.budget == "none" else parse_size(job.budget)
        engine_args = replace(engine_args, device="cuda", vram=vram)
    with load(open_checkpoint(args.model), engine_args, tell) as engine:
        shared = {"startup_s": seconds_to_first_token(engine), "plan": engine.plan.as_dict()}
        for row in job.rows:
            full = ROWS[row]
            work = replace(
                full, prompt=full.prompt // args.shrink, decode=-(-full.decode // args.shrink)
            )
            result = asdict(bench(engine, work, args.repeats))
            result["walked_ids_in_order"] = all(
                ids == list(range(fed[work.prompt], fed[-1] + 2))
                for repeat, generated in enumerate(result.pop("generated_ids"))
                for fed, ids in zip(
                    work.ids(repeat, engine.model.vocabulary_size), generated, strict=True
                )
            )
            head = {"row": row, "budget": job.budget, **asdict(work)}
            print(json.dumps(head | result | shared), flush=True)


def run(job: Job, args: argparse.Namespace, results: list[Result]) -> bool:
    command = [sys.executable, *sys.argv, "--child", job.budget, *job.rows]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        watchdog = threading.Timer(args.timeout, child.kill)
        watchdog.start()
        try:
            for line in child.stdout:
                if not line.startswith('{"row"'):
                    print(line, end="", flush=True)
                    continue
                results.append(result := json.loads(line))
                print(describe(result), flush=True)
                save(results, args)
            child.wait()
        finally:
            watchdog.cancel()
            child.kill()
    if child.returncode:
        print(f"{job.budget} {','.join(job.rows)}: exit status {child.returncode}", flush=True)
    return child.returncode == 0


def describe(result: Result) -> str:
    keys = "prefill_tok_s", "decode_tok_s", "hit_rate", "achieved_gb_s", "walked_ids_in_order"
    return f"{result['budget']} {result['row']}: {json.dumps({key: result[key] for key in keys})}"


def within_budget(result: Result) -> bool:
    peak = result["peak_vram_bytes"]
    return result["budget"] == "none" or peak is None or peak <= parse_size(result["budget"])


def cells(results: list[Result]) -> list[Result]:
    found = []
    for (row, phase), figures in FIGURES.items():
        for result in (result for result in results if result["row"] == row):
            target, peer = figures[result["budget"]]
            speed = median(warm(result[f"{phase}_tok_s"]))
            ratios = {"ratio_to_llama_cpp": speed / peer, "ratio_to_target": speed / target}
            found.append({"phase": phase, "tok_s": speed, **ratios, **result})
    return found


def markdown(results: list[Result]) -> str:
    rows = []
    for cell in cells(results):
        work = f"Prefill {cell['prompt']:,}"
        if cell["phase"] == "decode":
            work = f"Decode {cell['decode']} after {cell['prompt']:,}"
            work += f", {cell['sequences']} sequences" if cell["sequences"] > 1 else ""
        peak = figure(cell["peak_vram_bytes"], "bytes")
        rows.append(
            (
                work,
                cell["budget"],
                figure(cell["tok_s"]),
                f"{cell['ratio_to_llama_cpp']:.2f}x",
                f"{cell['ratio_to_target']:.2f}x",
                shares(cell["hit_rate"]),
                peak if within_budget(cell) else f"{peak} OVER BUDGET",
                figure(cell["peak_ram_bytes"], "bytes"),
                figure(cell["startup_s"], "s"),
                "yes" if cell["walked_ids_in_order"] else "NO",
            )
        )
    return f"Synthetic model; median of warm repeats.\n\n{table(COLUMNS, rows)}\n"


def save(results: list[Result], args: argparse.Namespace) -> None:
    if args.out:
        document = {"version": 1, "options": args.options, "cells": cells(results)}
        (args.out / "gpu_table.json").write_text(json.dumps(document, indent=1) + "\n")
        (args.out / "gpu_table.md").write_text(markdown(results))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--budgets", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--repeats", type=int, default=3, help="the first one warms the caches")
    parser.add_argument("--options", default="", help="more engine options, as one string")
    parser.add_argument("--out", type=Path, help="folder for gpu_table.json and gpu_table.md")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one process")
    parser.add_argument("--shrink", type=int, default=1, help="divide all lengths, for a dry run")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    if args.child:
        measure(Job(args.child[0], tuple(args.child[1:])), args)
        return 0
    jobs = plan_jobs(args.budgets, args.rows)
    if not jobs:
        raise SystemExit("The table has no cell for these rows under these budgets.")
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    finished = True
    for job in jobs:
        finished &= run(job, args, results)
        if not results:
            break  # what stopped the very first load would stop the others too
    print(f"\n{markdown(results)}", end="", flush=True)
    sound = all(result["walked_ids_in_order"] and within_budget(result) for result in results)
    return 0 if finished and sound else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except HeadraceError as error:
        sys.exit(str(error))
