import os
import sys

import pytest
from support.fake_machine import container, write_files

from headrace import system
from headrace.sizes import GIB, MIB


@pytest.mark.parametrize("version", [1, 2])
class TestContainers:
    def test_the_limit_wins_over_the_host(self, tmp_path, version):
        memory = system.memory(container(tmp_path, version, 2 * GIB, used=GIB // 2))
        assert memory == system.Memory(64 * GIB, 1536 * MIB, 2 * GIB)

    def test_file_cache_counts_as_available(self, tmp_path, version):
        root = container(tmp_path, version, 2 * GIB, used=2040 * MIB, cache=1940 * MIB)
        assert system.memory(root).available == 1948 * MIB

    def test_no_limit_means_the_host(self, tmp_path, version):
        memory = system.memory(container(tmp_path, version, None, used=GIB))
        assert memory == system.Memory(64 * GIB, 60 * GIB)


@pytest.mark.parametrize(
    ("version", "files", "threads"),
    [
        (2, {"pod/cpu.max": "max 100000"}, 3),
        (2, {"pod/cpu.max": "250000 100000"}, 2),
        (2, {"pod/job/cpu.max": "50000 100000"}, 1),
        (1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 3),
        (1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
    ],
)
def test_threads_follow_affinity_cores_and_quota(tmp_path, monkeypatch, version, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 4, 5}, raising=False)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    container(tmp_path, version, None)
    write_files(tmp_path, {siblings.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)})
    write_files(tmp_path, {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    found = system.processors(tmp_path)
    assert (found.logical, found.physical, found.useful_threads) == (5, 3, threads)


def test_threads_beside_a_gpu_leave_room_only_where_there_is_none():
    machines = (16, 16, None), (16, 8, None), (16, 8, 4.5), (2, 2, None)
    spare = [system.Processors(*machine).threads_beside_a_gpu for machine in machines]
    assert spare == [14, 14, 2, 1]


def test_without_linux_there_are_portable_figures_or_none(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    memory = system.memory(tmp_path)
    assert memory.total == pytest.approx(system.memory().total, rel=0.01)
    assert memory.available == memory.total // 2
    assert system.processors(tmp_path).useful_threads == os.cpu_count()
    assert system.peak_resident_bytes(tmp_path) > 10 * MIB
    assert system.processor_name(tmp_path)
    assert system.process_memory(tmp_path).resident is None
    assert not system.evict_from_page_cache(tmp_path)
    unknowable = "device_bytes_read", "swapped_pages", "busy_seconds", "process_age_seconds"
    assert [getattr(system, name)(tmp_path) for name in unknowable] == [None] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_this_process_is_measured():
    before = system.process_memory().resident
    held = b"x" * (64 * MIB)
    after = system.process_memory().resident
    assert after - before == pytest.approx(len(held), rel=0.25)
    assert system.peak_resident_bytes() >= after - MIB
