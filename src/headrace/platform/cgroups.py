"""A container's limits on memory and processors, in cgroup v1 and v2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from headrace.platform.kernel_files import read_fields, read_number, read_text

_NO_LIMIT = 1 << 60  # cgroup v1 spells "none" as a number near 2 ** 63


def memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit above this process, and what can still be had under it."""
    for folder in _control_groups("memory", root):
        if limit := _memory_limit(folder):
            yield limit, max(0, limit - _unreclaimable_bytes(folder))


def processor_quota(root: Path) -> float | None:
    """The tightest, in cores."""
    return min(filter(None, map(_processor_quota, _control_groups("cpu", root))), default=None)


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in cgroup v1 and v2."""
    groups = {}
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, source = (half.split() for half in line.partition(" - "))
        kind, options = source[0], source[-1].split(",")
        if kind in groups and (kind == "cgroup2" or controller in options):
            # A container is often shown only its own subtree, whose top is then its group.
            visible = groups[kind].is_relative_to(mount[3])
            below = groups[kind].relative_to(mount[3]) if visible else PurePosixPath()
            yield from (root / mount[4].lstrip("/") / level for level in (below, *below.parents))


def _memory_limit(folder: Path) -> int | None:
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [read_number(folder / name) for name in names]
    return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)


def _unreclaimable_bytes(folder: Path) -> int:
    used = (
        read_number(folder / "memory.current") or read_number(folder / "memory.usage_in_bytes") or 0
    )
    stat = read_fields(folder / "memory.stat")
    kinds = "active_file", "inactive_file", "slab_reclaimable"
    return max(0, used - sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds))


def _processor_quota(folder: Path) -> float | None:
    quota, _, period = read_text(folder / "cpu.max").partition(" ")
    quota = quota or read_text(folder / "cpu.cfs_quota_us")
    period = period or read_text(folder / "cpu.cfs_period_us")
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else None
