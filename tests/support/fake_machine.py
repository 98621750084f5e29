"""The /proc and /sys files of made-up machines."""

from types import SimpleNamespace

from headrace.sizes import GIB


def large_host(monkeypatch):
    """64 GiB with 60 available, and no swap."""
    memory = SimpleNamespace(total=64 * GIB, available=60 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(total=0))


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def container(root, version, limit, used=0, cache=0):
    """The limit is on the parent of the process's group; None is no limit."""
    halves = {"active_file": cache // 2, "inactive_file": cache - cache // 2}
    if version == 2:
        group = "sys/fs/cgroup/pod"
        files = {
            "proc/self/cgroup": "0::/pod/job",
            "proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
            f"{group}/job/memory.max": "max",
            f"{group}/memory.max": limit or "max",
            f"{group}/memory.current": used,
            f"{group}/memory.stat": "\n".join(f"{name} {n}" for name, n in halves.items()),
        }
    else:
        group = "sys/fs/cgroup/memory"
        files = {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a/job\n0::/",
            "proc/self/mountinfo": f"40 30 0:35 /docker/a /{group} ro - cgroup cgroup rw,memory\n"
            "41 30 0:36 /docker/a /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct",
            f"{group}/job/memory.limit_in_bytes": 9223372036854771712,
            f"{group}/memory.limit_in_bytes": limit or 9223372036854771712,
            f"{group}/memory.usage_in_bytes": used,
            f"{group}/memory.stat": "\n".join(f"{k} 0\ntotal_{k} {n}" for k, n in halves.items()),
        }
    return write_files(root, files)
