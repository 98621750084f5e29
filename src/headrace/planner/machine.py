"""What is really free on this machine."""

from dataclasses import dataclass
from pathlib import Path

from headrace.backends.cuda.probe import Gpu, find_gpu
from headrace.planner.engine_args import EngineArgs
from headrace.platform.kernel_files import ROOT
from headrace.platform.memory import Memory, machine_memory, resident_bytes
from headrace.platform.processors import Processors, usable_processors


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
