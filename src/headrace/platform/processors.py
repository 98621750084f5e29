"""The cores that this process may use, and time spent on them."""

import math
import os
import platform
import re
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from headrace.platform.cgroups import processor_quota
from headrace.platform.kernel_files import ROOT, read_text

_BUSY_STATES = "user", "nice", "system", "irq", "softirq", "steal"


@dataclass(frozen=True)
class Processors:
    logical: int  # that this process may run on
    physical: int  # distinct cores among them
    quota: float | None = None  # a container's share, in cores

    @property
    def useful_threads(self) -> int:
        """Threads beyond the cores or the quota only make the others wait."""
        return max(1, min(self.physical, math.floor(self.quota or self.physical)))

    @property
    def threads_beside_a_gpu(self) -> int:
        """The thread that waits for the GPU spins, and replies need one to be delivered."""
        return max(1, min(self.logical, math.floor(self.quota or self.logical)) - 2)


def usable_processors(root: Path = ROOT) -> Processors:
    allowed = _allowed_processors()
    # psutil counts the whole machine's cores, not those among the allowed processors.
    topology = root / "sys/devices/system/cpu"
    cores = {read_text(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed}
    return Processors(len(allowed), len(cores), processor_quota(root))


def processor_name(root: Path = ROOT) -> str:
    match = re.search(r"^model name\s*:\s*(.+)$", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def busy_seconds() -> float | None:
    """Time that anyone, a hypervisor included, has used on the cores this process may use."""
    allowed = _allowed_processors()
    cores = [times for n, times in enumerate(psutil.cpu_times(percpu=True)) if n in allowed]
    return sum(getattr(times, state, 0.0) for times in cores for state in _BUSY_STATES) or None


def process_age_seconds() -> float:
    started = psutil.Process().create_time()
    if psutil.LINUX:  # where psutil adds a time of boot that is only good to a second
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())
    return time.time() - started


def _allowed_processors() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
