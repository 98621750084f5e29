"""A line on standard error that shows how far some work has come, and then goes."""

import sys
from typing import Self


class ProgressLine:
    """It shows only on a terminal, and imports its library only then."""

    def __init__(self, quiet: bool = False) -> None:
        self._bar = None
        if not quiet and sys.stderr and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(
                console=Console(stderr=True), transient=True, redirect_stdout=False
            )
            self._task = self._bar.add_task("", total=1)

    def show(self, description: str, fraction: float) -> None:
        if self._bar:
            if not self._bar.live.is_started:
                self._bar.reset(self._task, description=description)
                self._bar.start()
            self._bar.update(self._task, description=description, completed=fraction)

    def clear(self) -> None:
        if self._bar and self._bar.live.is_started:
            self._bar.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()
