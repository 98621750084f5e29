"""A child process that runs one function, answers its parent once, and never outlives it."""

import asyncio
import os
import pickle
import signal
import sys
import threading
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from headrace.errors import HeadraceError

Answer = Callable[[Any], None]
Task = Callable[[Answer], None]  # must pickle

_STOP_SECONDS = 10


class Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def answer(self) -> Any:
        assert self._process.stdout
        if not (written := await self._process.stdout.read()):
            raise HeadraceError(f"Its process {await self.ending()}.")
        if isinstance(answer := pickle.loads(written), HeadraceError):
            raise answer
        return answer

    async def ending(self) -> str:
        """Wait for the process to end, and say how it did."""
        status = await self._process.wait()
        return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


@asynccontextmanager
async def running_child(task: Task) -> AsyncIterator[Child]:
    """On leaving, the process has ended and its memory is free."""
    # Its own session keeps Ctrl-C from it while the parent lets replies finish.
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, stdin=PIPE, stdout=PIPE, start_new_session=True
    )
    assert process.stdin
    try:
        # The task holds keys, which a command line would show to every user.
        process.stdin.write(pickle.dumps(task))
        yield Child(process)
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            except TimeoutError:
                process.kill()
        await process.wait()


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    # Whatever a library prints must not mix with the answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def answer(value: Any) -> None:
        with answers:
            pickle.dump(value, answers)

    task: Task = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        task(answer)
    except (HeadraceError, OSError) as error:
        if answers.closed:
            raise
        answer(HeadraceError(str(error)))


if __name__ == "__main__":
    _main()
