"""Planning a comparison, and starting its processes."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from headrace.checkpoint import Checkpoint
from headrace.measure.compare.judge import Comparison
from headrace.measure.compare.observation import Job, Observation
from headrace.measure.compare.records import ComparePlan, CompareRun, CompareTokens
from headrace.measure.controls import watch
from headrace.measure.environment import fingerprint
from headrace.measure.experiment import carry_out
from headrace.measure.schedule import Arm, Slot
from headrace.measure.scrub import scrub
from headrace.measure.summary import Summary
from headrace.measure.workload import Workload, with_room
from headrace.models import build_model
from headrace.planner import EngineArgs

_WORKER = "headrace.measure.compare.worker"
_WARM_UP_STEPS = 8


def plan_comparison(
    checkpoint: Checkpoint,
    options: Mapping[Arm, str],
    cases: list[Workload],
    pairs: int,
    kl_tolerance: float | None,
    tie_margin: float,
) -> Comparison:
    vocabulary = build_model(checkpoint).vocabulary_size
    warm_up = replace(cases[0], decode=min(cases[0].decode, _WARM_UP_STEPS))
    a, b = scrub(options["A"]), scrub(options["B"])
    plan = ComparePlan(
        fingerprint(checkpoint), a, b, cases, warm_up, pairs, kl_tolerance, tie_margin
    )
    ids = [case.ids(repeat, vocabulary) for repeat, case in enumerate([warm_up, *cases])]
    return Comparison(plan, CompareTokens(cases=ids[1:], warm_up=ids[0]))


def run_comparison(
    comparison: Comparison,
    checkpoint: Checkpoint,
    engine_args: Mapping[Arm, EngineArgs],
    folder: Path,
    tell: Callable[[str], None],
) -> Summary:
    plan, tokens = comparison.plan, comparison.tokens
    model = checkpoint.folder or checkpoint.files[0]  # a hub id would time the network too
    cases = list(zip(plan.cases, tokens.cases, strict=True))
    with tempfile.TemporaryDirectory(prefix="headrace-") as scratch:
        logits = None if plan.kl_tolerance is None else Path(scratch)

        def make_run(slot: Slot) -> tuple[CompareRun, str]:
            arm_args = with_room(engine_args[slot.arm], plan.cases)
            if checkpoint.adapter and not arm_args.lora:
                arm_args = replace(arm_args, lora=str(checkpoint.adapter.path))
            job = Job(model, arm_args, cases, (plan.warm_up, tokens.warm_up))
            if slot.stage == "check":
                save, compare = (logits, None) if slot.arm == "A" else (None, logits)
                job = replace(job, trace=True, save_logits=save, compare_logits=compare)
            return _run_process(slot, job, Path(scratch))

        return carry_out(comparison, make_run, folder, tell)


def _run_process(slot: Slot, job: Job, scratch: Path) -> tuple[CompareRun, str]:
    job_path, result_path = scratch / "job", scratch / "result"
    job_path.write_bytes(pickle.dumps(job))
    command = [sys.executable, "-P", "-u", "-m", _WORKER, str(job_path), str(result_path)]
    process, controls = watch(
        lambda: subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT),
        owns_the_work=True,
    )
    log = process.stdout.decode(errors="replace")
    if process.returncode:
        last_line = log.strip().rpartition("\n")[2] if process.returncode > 0 else ""
        error = scrub(last_line) or f"the process ended with status {process.returncode}"
        return CompareRun(slot, controls, error, None), log
    observation: Observation = pickle.loads(result_path.read_bytes())
    swapped = [case.memory.swapped for case in observation.cases]
    most_swapped = max((nbytes for nbytes in swapped if nbytes is not None), default=None)
    controls = replace(controls, process_swapped_bytes=most_swapped)
    return CompareRun(slot, controls, None, observation), log
