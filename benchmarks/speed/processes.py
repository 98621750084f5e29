"""Running workers, so that one which fails or hangs costs only the task that it was on."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.speed.jobs import ANSWER_START, Job, Task
from headrace.platform.memory import machine_memory

ROOT = Path(__file__).parents[2]
LOG_TAIL_BYTES = 4096
HOLD_MEMORY = "import sys; held = b'x' * int(sys.argv[1]); print(flush=True); sys.stdin.read()"


class StepError(Exception):
    pass


@dataclass(frozen=True)
class Runner:
    log: Path  # takes every process's standard error
    timeout: float
    deadline: float  # by `time.monotonic()`

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def answers(
        self, command: Sequence[str], environment: dict[str, str], job: Job
    ) -> Iterator[tuple[Task, dict[str, Any] | StepError]]:
        """After a failure the rest get a new process, until two in a row have answered nothing."""
        waiting, barren = list(job.tasks), 0
        while waiting and self.seconds_left > 0:
            given = json.dumps(asdict(replace(job, tasks=waiting)))
            barren += 1
            try:
                with closing(self.lines(command, environment, given)) as lines:
                    for line in lines:
                        if line.startswith(ANSWER_START):
                            barren = 0
                            yield waiting.pop(0), json.loads(line)
                raise StepError("the worker ended early")
            except StepError as error:
                lost = 1 if barren < 2 else len(waiting)
                yield from ((task, error) for task in waiting[:lost])
                del waiting[:lost]

    def lines(
        self, command: Sequence[str], environment: dict[str, str], given: str = ""
    ) -> Iterator[str]:
        """A process's output. The time-out is for each line, and for its ending."""
        timed_out = threading.Event()
        with (
            self.log.open("a") as log,
            psutil.Popen(
                command,
                cwd=ROOT,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                errors="replace",
            ) as process,
        ):

            def watch() -> threading.Timer:
                seconds = min(self.timeout, self.seconds_left)
                timer = threading.Timer(seconds, lambda: (timed_out.set(), kill(process)))
                timer.start()
                return timer

            start, watchdog = log.tell(), watch()
            try:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(given)
                for line in process.stdout:
                    watchdog.cancel()
                    yield line
                    watchdog = watch()
                status = process.wait()
            finally:
                watchdog.cancel()
                kill(process)
        if timed_out.is_set():
            raise StepError("timed out")
        if status:
            raise StepError(f"exit status {int(status)}: {self._last_words(start)}")

    def _last_words(self, start: int) -> str:
        with self.log.open("rb") as log:
            log.seek(max(start, self.log.stat().st_size - LOG_TAIL_BYTES))
            return log.read().decode(errors="replace").strip().rpartition("\n")[2]


def kill(process: psutil.Process) -> None:
    """With its children, such as a server that would keep the GPU's memory."""
    with suppress(psutil.NoSuchProcess):
        for each in *process.children(recursive=True), process:
            with suppress(psutil.NoSuchProcess):
                each.kill()


@contextmanager
def leaving_free(nbytes: int) -> Iterator[None]:
    """Another process holds the rest of the memory, which starves all else on the machine."""
    command = [sys.executable, "-c", HOLD_MEMORY, str(max(0, machine_memory().available - nbytes))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield
        if holder.poll() is not None:
            raise StepError("the process that held the memory died")
