"""What a worker is given and how it answers. Peers' Pythons import this, so it needs no package."""

import json
import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.speed.cells import BUDGETS, MODELS, Cell, Row

ANSWER_START = '{"row"'  # as in the baseline's own script
HEADRACE_COMMAND = [sys.executable, "-c", "from headrace.cli.main import main; main()"]
BLOCK_BYTES = 512

Ids = list[list[int]]  # by sequence


@dataclass(frozen=True)
class Task:
    """For each repeat, `ids` has every prompt and its reply. An append has one growing chat."""

    cell: Cell
    row: Row
    options: dict[str, Any]  # of the engine, as `LLM` takes them
    ids: list[Ids]

    @property
    def sampling(self) -> dict[str, float]:
        return MODELS[self.cell.model].sampling if self.row.sampled else {}

    @property
    def vram(self) -> int | None:
        return BUDGETS[self.cell.budget].vram if self.options["device"] == "cuda" else None

    def chats(self) -> list[tuple[list[int], list[int]]]:
        """For each repeat, what is cached and what is appended."""
        ((chat,),), size = self.ids, self.row.append
        return [(chat[:at], chat[at : at + size]) for at in range(self.row.prompt, len(chat), size)]

    def walked(self, drawn: Sequence[Ids]) -> bool | None:
        """Whether each token drawn was the count's next. Only MTP's file is sharp when sampled."""
        if self.row.sampled and not self.row.mtp:
            return None
        replies = [[row[self.row.prompt :] for row in ids] for ids in self.ids]
        return replies == [[row[:-1] for row in ids] for ids in drawn]

    def answer(self, **figures: Any) -> None:
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        head = {"row": self.cell.row, "device_bytes_read": blocks * BLOCK_BYTES}
        print(json.dumps(head | figures), flush=True)


@dataclass(frozen=True)
class Job:
    path: str
    tasks: list[Task]
    repeats: int
    more_options: str = ""
    checkout: str = ""  # of the baseline

    @classmethod
    def read(cls) -> Self:
        given = json.load(sys.stdin)
        tasks = [
            Task(Cell(*task["cell"]), Row(**task["row"]), task["options"], task["ids"])
            for task in given["tasks"]
        ]
        return cls(**given | {"tasks": tasks})

    @property
    def sequences(self) -> int:
        return max(task.row.sequences for task in self.tasks)

    @property
    def options(self) -> dict[str, Any]:
        return self.tasks[0].options | {"context": max(task.row.context for task in self.tasks)}

    def require_checkout(self, imported: str) -> None:
        """An editable install of another checkout comes before PYTHONPATH."""
        if self.checkout and not Path(imported).is_relative_to(self.checkout):
            raise SystemExit(f"This Python imports {imported}; give --baseline-python.")


def as_flags(options: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
