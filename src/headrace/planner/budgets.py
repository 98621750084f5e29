"""How much of each memory a plan may use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace.planner.machine import Machine
from headrace.platform.gpus import Gpu
from headrace.sizes import GIB, MIB, format_size

GPU_MARGIN = 256 * MIB  # other programs' share of the card varies
DISPLAY_MARGIN = GIB  # room to open a browser or play a video


@dataclass(frozen=True)
class Budget:
    option: str  # that sets it
    memory: str  # its name for the user
    asked: int | None
    free: int  # the most that can be had
    default: int
    scarcity: str  # why no more is free

    @property
    def nbytes(self) -> int:
        return min(self.asked, self.free) if self.asked else self.default

    @property
    def warning(self) -> str | None:
        if not self.asked or self.asked <= self.free:
            return None
        return (
            f"{self.option} {format_size(self.asked)} is more than is free: {self.scarcity}. "
            f"Planning within {format_size(self.free)}."
        )

    def describe(self) -> str:
        return describe_each([self])

    def remedy(self, needed: int) -> str:
        return remedy_for_each([self], [needed])


def ram_budget(machine: Machine, asked: int | None) -> Budget:
    """Swap never counts: a cache that is swapped out is slower than the file it came from."""
    memory = machine.memory
    room = memory.available + machine.resident
    if memory.container_limit and memory.container_limit < memory.total:
        room = min(room, memory.container_limit)
        scarcity = f"this container's limit is {format_size(memory.container_limit)}"
    else:
        scarcity = f"this machine has {format_size(memory.total)}"
    scarcity += f", of which {format_size(room)} is available"
    scarcity += " without swapping" if memory.swap else ""
    # The kernel needs page tables and I/O buffers; by default other programs keep some room too.
    free, default = room - min(room // 50, GIB), room - min(room // 10, 8 * GIB)
    return Budget("--ram", "RAM", asked, free, default, scarcity)


def vram_budgets(gpus: Sequence[Gpu], asked: Sequence[int | None]) -> list[Budget]:
    """A GPU that is named twice gives each of its stages half of what is free."""
    budgets = []
    for gpu, size in zip(gpus, asked, strict=True):
        free = gpu.free_bytes // sum(other.ordinal == gpu.ordinal for other in gpus)
        name = f"cuda:{gpu.ordinal}" if len(gpus) > 1 else "the GPU"
        budgets.append(vram_budget(replace(gpu, free_bytes=free), size, name))
    return budgets


def describe_each(budgets: Sequence[Budget]) -> str:
    """Of budgets that one option sets."""
    first, sizes = budgets[0], [format_size(budget.nbytes) for budget in budgets]
    if all(budget.asked and not budget.warning for budget in budgets):
        return f"{first.option} {','.join(sizes)}"
    return f"the {' and '.join(sizes)} of {first.memory} that is free"


def remedy_for_each(budgets: Sequence[Budget], needed: Sequence[int]) -> str:
    sizes = [format_size(nbytes, round_up=True) for nbytes in needed]
    for budget, nbytes, size in zip(budgets, needed, sizes, strict=True):
        if nbytes > budget.free:
            return f"it needs {size} of {budget.memory}, and {budget.scarcity}"
    return f"use {budgets[0].option} {','.join(sizes)} or more"


def vram_budget(gpu: Gpu, asked: int | None, name: str = "the GPU") -> Budget:
    scarcity = f"{name} has {format_size(gpu.free_bytes)} free of {format_size(gpu.total_bytes)}"
    kept, margin = 0, GPU_MARGIN
    if gpu.has_display:
        kept, margin = GPU_MARGIN, DISPLAY_MARGIN
        scarcity += f", and its display keeps {format_size(kept)} of that"
    free, default = (max(0, gpu.free_bytes - nbytes) for nbytes in (kept, margin))
    return Budget("--vram", "GPU memory", asked, free, default, scarcity)


def unified_budgets(pool: Budget, host_bytes: int, asked: int | None) -> tuple[Budget, Budget]:
    """RAM's and the GPU's parts of one memory. Unless it is asked to take less, the GPU gets all
    but `host_bytes`, so that no expert is held twice."""
    scarcity = f"the GPU and the CPU share {pool.describe()}"
    room = max(0, pool.nbytes - host_bytes)
    vram = Budget("--vram", "GPU memory", asked, room, room, scarcity)
    left = pool.nbytes - vram.nbytes
    return Budget("--ram", "RAM", None, left, left, scarcity), vram
