"""One fresh process of a comparison: `python -m ... JOB RESULT`, both files pickled."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np

from headrace.arrays import Floats
from headrace.checkpoint import open_checkpoint
from headrace.engine import Engine, load
from headrace.errors import HeadraceError
from headrace.measure.compare.observation import (
    CaseResult,
    Job,
    Observation,
    Trace,
    hash_ids,
    short_hash,
)
from headrace.measure.divergence import kl_divergence
from headrace.measure.timing import run_pass, seconds_to_first_token
from headrace.platform.memory import peak_resident_bytes, process_memory


class _Tracer:
    """Hashes each step's logits. Arm A may leave them on disk for arm B to measure against."""

    def __init__(self, job: Job, case: int, sequences: int) -> None:
        self._job = job
        self._case = case
        self.hashes: list[list[str]] = [[] for _ in range(sequences)]
        self.divergences: list[list[float]] = [[] for _ in range(sequences)]

    def read(self, sequence: int, step: int, logits: Floats) -> None:
        content = logits.tobytes()
        self.hashes[sequence].append(short_hash(content))
        name = f"{self._case}-{sequence}-{step}"
        if self._job.save_logits:
            (self._job.save_logits / name).write_bytes(content)
        if self._job.compare_logits:
            reference = np.fromfile(self._job.compare_logits / name, np.float32)
            self.divergences[sequence].append(float(f"{kl_divergence(reference, logits):.3g}"))


def observe(engine: Engine, job: Job) -> Observation:
    startup_s = seconds_to_first_token(engine)
    run_pass(engine, *job.warm_up)
    return Observation(startup_s, [_run_case(engine, job, case) for case in range(len(job.cases))])


def _run_case(engine: Engine, job: Job, case: int) -> CaseResult:
    workload, ids = job.cases[case]
    tracer = _Tracer(job, case, len(ids))
    done = run_pass(engine, workload, ids, read_logits=tracer.read if job.trace else None)
    divergences = tracer.divergences if job.compare_logits else None
    return CaseResult(
        timing=done.timing,
        peak_ram_bytes=peak_resident_bytes(),
        peak_gpu_bytes=engine.peak_gpu_bytes(),
        memory=process_memory(),
        argmax_hash=hash_ids(done.drawn),
        trace=Trace(done.drawn, tracer.hashes, divergences) if job.trace else None,
    )


def main(job_path: Path, result_path: Path) -> None:
    job: Job = pickle.loads(job_path.read_bytes())
    with load(open_checkpoint(job.model), job.engine_args, print) as engine:
        if job.trace and engine.plan:
            print("Memory plan:", json.dumps(engine.plan.as_dict()))
        result_path.write_bytes(pickle.dumps(observe(engine, job)))


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except HeadraceError as error:
        sys.exit(str(error))
