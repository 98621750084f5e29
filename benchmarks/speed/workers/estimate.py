"""What `headrace plan` expects of each budget, and the link's speed."""

import json
import shlex
import subprocess
from functools import cache

from benchmarks.speed.jobs import HEADRACE_COMMAND, Job, as_flags
from headrace.backends.cuda.probe import gpu_rates
from headrace.measure.traffic import GB


@cache
def estimate(*arguments: str) -> dict[str, float]:
    done = subprocess.run([*HEADRACE_COMMAND, "plan", "--json", *arguments], stdout=subprocess.PIPE)
    if done.returncode or not (speeds := json.loads(done.stdout)["estimate"]):
        raise SystemExit(1)  # it has said why
    return speeds


def main() -> None:
    job = Job.read()
    link = gpu_rates(0).link / GB if job.options["device"] == "cuda" else None
    for task in job.tasks:
        flags = as_flags(task.options | {"context": task.row.context})
        speeds = estimate(job.path, *flags, *shlex.split(job.more_options))
        task.answer(**{name: [speed] for name, speed in speeds.items()}, link_gb_s=link)


if __name__ == "__main__":
    main()
