"""What the operating system says about the machine and this process.

Linux answers through /proc and /sys. Elsewhere a portable figure stands in where one exists, and
the answer is None where none does. `root` lets a test supply those files, or leave them out.
Direct reads and file mappings have their fallbacks in native/store/files.cpp.
"""

import contextlib
import math
import os
import platform
import re
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

ROOT = Path("/")

_NO_LIMIT = 1 << 60  # cgroup v1 spells "none" as a number near 2 ** 63


@dataclass(frozen=True)
class Memory:
    """`available` can be had without swapping, and counts file cache that would be given up."""

    total: int
    available: int
    container_limit: int | None = None
    swap: int = 0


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


@dataclass(frozen=True)
class ProcessMemory:
    resident: int | None
    anonymous: int | None
    file_backed: int | None
    shared: int | None
    swapped: int | None


def memory(root: Path = ROOT) -> Memory:
    """The host's memory, cut down to the tightest container limit above this process."""
    host = _fields(root / "proc/meminfo")
    total = host.get("MemTotal") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = host.get("MemAvailable", total // 2)
    limits = []
    for folder in _control_groups("memory", root):
        if limit := _memory_limit(folder):
            limits.append(limit)
            available = min(available, max(0, limit - _unreclaimable_bytes(folder)))
    return Memory(total, available, min(limits, default=None), host.get("SwapTotal", 0))


def processors(root: Path = ROOT) -> Processors:
    allowed = _allowed_processors()
    topology = root / "sys/devices/system/cpu"
    cores = {_text(topology / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed}
    quotas = filter(None, map(_processor_quota, _control_groups("cpu", root)))
    return Processors(len(allowed), len(cores), min(quotas, default=None))


def processor_name(root: Path = ROOT) -> str:
    match = re.search(r"^model name\s*:\s*(.+)$", _text(root / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def process_memory(root: Path = ROOT) -> ProcessMemory:
    status = _fields(root / "proc/self/status")
    return ProcessMemory(*map(status.get, ("VmRSS", "RssAnon", "RssFile", "RssShmem", "VmSwap")))


def peak_resident_bytes(root: Path = ROOT) -> int:
    # The portable figure comes second because on Linux it can be the parent process's peak.
    if peak := _fields(root / "proc/self/status").get("VmHWM"):
        return peak
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def device_bytes_read(root: Path = ROOT) -> int | None:
    """What this process has made storage devices read; the page cache does not count."""
    return _fields(root / "proc/self/io").get("read_bytes")


def swapped_pages(root: Path = ROOT) -> int | None:
    """Pages that the whole machine has swapped in or out since it started."""
    counts = _fields(root / "proc/vmstat")
    return counts["pswpin"] + counts["pswpout"] if "pswpin" in counts else None


def busy_seconds(root: Path = ROOT) -> float | None:
    """Time that anyone, a hypervisor included, has used on the cores this process may use."""
    names = {f"cpu{n}" for n in _allowed_processors()}
    rows = [row for row in map(str.split, _text(root / "proc/stat").splitlines()) if row]
    busy_columns = 1, 2, 3, 6, 7, 8  # user, nice, system, irq, softirq, steal
    ticks = [int(row[column]) for row in rows if row[0] in names for column in busy_columns]
    return sum(ticks) / os.sysconf("SC_CLK_TCK") if any(ticks) else None


def process_age_seconds(root: Path = ROOT) -> float | None:
    status, uptime = _text(root / "proc/self/stat"), _text(root / "proc/uptime")
    if not (status and uptime):
        return None
    start_ticks = int(status.rpartition(")")[2].split()[19])
    return float(uptime.split()[0]) - start_ticks / os.sysconf("SC_CLK_TCK")


def evict_from_page_cache(path: Path) -> bool:
    """Drop a file's cached pages, so that the next read is the device's. False if impossible."""
    if not hasattr(os, "posix_fadvise"):
        return False
    with path.open("rb") as file:
        with contextlib.suppress(OSError):
            os.fdatasync(file.fileno())  # pages not yet written would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


def _allowed_processors() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in cgroup v1 and v2."""
    groups = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, source = (half.split() for half in line.partition(" - "))
        kind, options = source[0], source[-1].split(",")
        if kind in groups and (kind == "cgroup2" or controller in options):
            # A container is often shown only its own subtree, whose top is then its group.
            visible = groups[kind].is_relative_to(mount[3])
            below = groups[kind].relative_to(mount[3]) if visible else PurePosixPath()
            yield from (root / mount[4].lstrip("/") / level for level in (below, *below.parents))


def _memory_limit(folder: Path) -> int | None:
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [_number(folder / name) for name in names]
    return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)


def _unreclaimable_bytes(folder: Path) -> int:
    used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
    stat = _fields(folder / "memory.stat")
    kinds = "active_file", "inactive_file", "slab_reclaimable"
    return max(0, used - sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds))


def _processor_quota(folder: Path) -> float | None:
    quota, _, period = _text(folder / "cpu.max").partition(" ")
    quota = quota or _text(folder / "cpu.cfs_quota_us")
    period = period or _text(folder / "cpu.cfs_period_us")
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdigit() else None


def _fields(path: Path) -> dict[str, int]:
    """A file of `name value` or `name: value kB` lines, with sizes in bytes."""
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", _text(path), re.MULTILINE)
    return {name: int(value) * (1024 if unit else 1) for name, value, unit in lines}
