"""The server's log, which never makes a request wait."""

import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MOST_WAITING_LINES = 1024
_LONGEST_LINE = 16_384
_FLUSH_SECONDS = 1


class QueuedHandler(logging.Handler):
    """Writes on a thread of its own. While the reader is behind, lines are dropped and counted."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        # Not a file object: a thread stuck in one keeps its lock, which Python wants at exit.
        self._descriptor = descriptor
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_WAITING_LINES)
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="headrace-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        gap = f"{self._dropped} lines of the log were dropped\n" if self._dropped else ""
        try:
            self._lines.put_nowait(f"{gap}{self.format(record)[-_LONGEST_LINE:]}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put(None, timeout=_FLUSH_SECONDS)
            self._writer.join(_FLUSH_SECONDS)

    def _write(self) -> None:
        while line := self._lines.get():
            data = line.encode(errors="backslashreplace")
            with suppress(OSError):  # a full disk, or a reader that has gone
                while data:
                    data = data[os.write(self._descriptor, data) :]


@contextmanager
def logging_to_stderr(level: str) -> Iterator[None]:
    handler, ours = QueuedHandler(2), logging.getLogger("headrace")
    handler.setLevel(level.upper())
    ours.setLevel(level.upper())
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        ours.setLevel(logging.NOTSET)
        handler.finish()
