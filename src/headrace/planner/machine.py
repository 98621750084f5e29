"""What is really free on this machine."""

from dataclasses import dataclass, replace
from pathlib import Path

from headrace.planner.engine_args import EngineArgs
from headrace.platform.gpus import Gpu, find_gpu
from headrace.platform.kernel_files import ROOT
from headrace.platform.memory import Memory, machine_memory, resident_bytes
from headrace.platform.processors import Processors, usable_processors

_AMPLE = 1 << 50


@dataclass(frozen=True)
class Machine:
    memory: Memory
    processors: Processors
    resident: int = 0  # what this process holds already, which counts against --ram
    gpu: Gpu | None = None


def probe_machine(engine_args: EngineArgs, root: Path = ROOT) -> Machine:
    """The GPU is looked at only if the wishes allow one."""
    gpu = None if engine_args.device == "cpu" else find_gpu()
    return Machine(machine_memory(root), usable_processors(root), resident_bytes(), gpu)


def imagined_machine(here: Machine, engine_args: EngineArgs) -> Machine:
    """One on which the budgets that are given can be had. It has a GPU only with `vram`."""
    memory = Memory(_AMPLE, _AMPLE) if engine_args.ram else here.memory
    gpu = Gpu("another machine's GPU", _AMPLE, _AMPLE, (8, 6)) if engine_args.vram else None
    return replace(here, memory=memory, gpu=gpu)
