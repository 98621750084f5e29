"""The machine's memory, and this process's share of it."""

import ctypes
import resource
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import psutil

from headrace.platform.cgroups import memory_limits
from headrace.platform.kernel_files import ROOT, read_fields

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MAPPED, _IN_USE = 4, 7  # `hblkhd` and `uordblks`


@dataclass(frozen=True)
class Memory:
    """`available` can be had without swapping, and counts file cache that would be given up."""

    total: int
    available: int
    container_limit: int | None = None
    swap: int = 0


@dataclass(frozen=True)
class ProcessMemory:
    resident: int | None
    anonymous: int | None
    file_backed: int | None
    shared: int | None
    swapped: int | None


def machine_memory(root: Path = ROOT) -> Memory:
    """The host's memory, cut down to the tightest container limit above this process."""
    with warnings.catch_warnings(action="ignore"):  # of other figures that a sandbox leaves out
        host, swap = psutil.virtual_memory(), psutil.swap_memory()
    limits = list(memory_limits(root))
    return Memory(
        total=host.total,
        available=min([host.available, *(room for _, room in limits)]),
        container_limit=min((limit for limit, _ in limits), default=None),
        swap=swap.total,
    )


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def stop_hoarding_freed_memory() -> None:
    """After freeing one large block, glibc would keep up to 64 MiB spare for every thread."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 4 * 2**20)


def release_freed_memory() -> None:
    """Gaps in a thread's heap stay resident in glibc, though no other thread can use them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class _Heap(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_int * 10),)  # glibc's `struct mallinfo`


@cache
def _mallinfo() -> Callable[[], _Heap]:
    function: Any = getattr(ctypes.PyDLL(None), "mallinfo", None)  # which keeps the GIL
    if function is None:
        return _Heap
    function.restype = _Heap
    return cast(Callable[[], _Heap], function)


def heap_mark() -> int:
    counts = _mallinfo()().counts
    return int(counts[_MAPPED] + counts[_IN_USE])


def heap_growth(mark: int) -> int:
    """In what all threads hold from `malloc`, since `mark`. Only glibc tells; elsewhere it is 0."""
    return ctypes.c_int32(heap_mark() - mark).value  # its counts wrap around


def process_memory(root: Path = ROOT) -> ProcessMemory:
    kinds = map(
        read_fields(root / "proc/self/status").get, ("RssAnon", "RssFile", "RssShmem", "VmSwap")
    )
    return ProcessMemory(resident_bytes(), *kinds)


def peak_resident_bytes(root: Path = ROOT) -> int:
    # The portable figure comes second because on Linux it can be the parent process's peak.
    if peak := read_fields(root / "proc/self/status").get("VmHWM"):
        return peak
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def swap_traffic_bytes() -> int | None:
    """What the whole machine has swapped in and out since it started."""
    with warnings.catch_warnings(record=True, action="always") as unknown:
        swap = psutil.swap_memory()
    return None if unknown else swap.sin + swap.sout
