"""What storage devices deliver, apart from the page cache."""

import contextlib
import os
from pathlib import Path

import psutil


def device_bytes_read() -> int | None:
    """What this process has made storage devices read; the page cache does not count."""
    process = psutil.Process()
    return process.io_counters().read_bytes if hasattr(process, "io_counters") else None


def evict_from_page_cache(path: Path) -> bool:
    """Drop a file's cached pages, so that the next read is the device's. False if impossible."""
    if not hasattr(os, "posix_fadvise"):
        return False
    with path.open("rb") as file:
        with contextlib.suppress(OSError):
            os.fdatasync(file.fileno())  # pages not yet written would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True
