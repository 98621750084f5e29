"""What is really free on this machine."""

from dataclasses import dataclass
from pathlib import Path

from headrace import system
from headrace.backends.cuda.probe import Gpu, find_gpu
from headrace.planner.engine_args import EngineArgs


@dataclass(frozen=True)
class Machine:
    memory: system.Memory
    processors: system.Processors
    resident: int = 0  # what this process holds already, which counts against --ram
    gpu: Gpu | None = None


def probe_machine(engine_args: EngineArgs, root: Path = system.ROOT) -> Machine:
    """The GPU is looked at only if the wishes allow one."""
    gpu = None if engine_args.device == "cpu" else find_gpu()
    resident = system.process_memory(root).resident or system.peak_resident_bytes(root)
    return Machine(system.memory(root), system.processors(root), resident, gpu)
