"""What is really free on this machine."""

from dataclasses import dataclass, replace
from pathlib import Path

from headrace.planner.engine_args import EngineArgs
from headrace.platform.gpus import Gpu, find_gpu
from headrace.platform.kernel_files import ROOT
from headrace.platform.memory import Memory, machine_memory, resident_bytes
from headrace.platform.processors import Processors, usable_processors

AMPLE = 1 << 50  # bytes: more than any model takes
_NO_SUCH_GPU = "no GPU has that number, and `headrace doctor` lists those there are"


@dataclass(frozen=True)
class Machine:
    memory: Memory
    processors: Processors
    resident: int = 0  # what this process holds already, which counts against --ram
    gpus: tuple[Gpu, ...] = ()  # those that were asked for, in that order

    @property
    def is_unified(self) -> bool:
        return any(gpu.unified for gpu in self.gpus)


def probe_machine(engine_args: EngineArgs, root: Path = ROOT) -> Machine:
    """Only the GPUs that the arguments allow are looked at."""
    gpus = []
    for ordinal in engine_args.ordinals:
        if gpu := find_gpu(ordinal=ordinal):
            gpus.append(gpu)
        elif ordinal or len(engine_args.ordinals) > 1:
            gpus.append(Gpu(f"cuda:{ordinal}", problem=_NO_SUCH_GPU, ordinal=ordinal))
    return Machine(machine_memory(root), usable_processors(root), resident_bytes(), tuple(gpus))


def imagined_machine(here: Machine, engine_args: EngineArgs) -> Machine:
    """One on which the budgets that are given can be had. It has GPUs only with `vram`."""
    memory = Memory(AMPLE, AMPLE) if engine_args.ram else here.memory
    card = Gpu("another machine's GPU", AMPLE, AMPLE, (8, 6))
    gpus = tuple(replace(card, ordinal=ordinal) for ordinal in engine_args.ordinals)
    return replace(here, memory=memory, gpus=gpus if engine_args.vram else ())
