"""Print the seconds from starting a process to a model's first token, and to the 2.4T model's plan.

Each figure is a median, after one start that fills the caches.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.speed.jobs import HEADRACE_COMMAND
from headrace.measure.bench import warm
from headrace.measure.tables import figure, table

QUESTION = "What is the capital of France?"


def seconds(arguments: list[str], until_exit: bool) -> float:
    started = time.perf_counter()
    command = [*HEADRACE_COMMAND, *arguments, "--device", "cpu"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert child.stdout
        child.stdout.read(1)
        printed = time.perf_counter()
        _, complaint = child.communicate()
    if child.returncode:
        raise SystemExit(complaint.decode())
    return (time.perf_counter() if until_exit else printed) - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--repeats", type=int, default=4)
    args = parser.parse_args()

    def timed(arguments: list[str], until_exit: bool) -> str:
        starts = [seconds(arguments, until_exit) for _ in range(args.repeats + 1)]
        return figure(median(warm(starts)))

    with tempfile.TemporaryDirectory() as folder:
        write = sys.executable, "-m", "benchmarks.synthetic", "2.4t", f"{folder}/largest.gguf"
        largest = subprocess.check_output([*write, "--shards=10", "--holes=all"], text=True).strip()
        rows = [
            [
                f'`headrace run {args.model.name} "{QUESTION}"`',
                "The first token is printed",
                timed(["run", str(args.model), QUESTION], until_exit=False),
            ],
            [
                "`headrace plan` on the 2.4T model's ten shards, as sparse files",
                "It exits",
                timed(["plan", largest, "--ram", "128GiB", "--elsewhere"], until_exit=True),
            ],
        ]
    print(table(["Command", "Until", "Seconds"], rows))


if __name__ == "__main__":
    main()
