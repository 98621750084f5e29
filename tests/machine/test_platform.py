import mmap
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from support.fake_machine import container, large_host, write_files

from headrace.platform.disks import evict_from_page_cache
from headrace.platform.folders import cache_folder
from headrace.platform.memory import Memory, machine_memory, peak_resident_bytes, process_memory
from headrace.platform.processors import Processors, processor_name, usable_processors
from headrace.sizes import GIB, MIB


@pytest.mark.parametrize("version", [1, 2])
class TestContainers:
    @pytest.fixture(autouse=True)
    def host(self, monkeypatch):
        large_host(monkeypatch)

    def test_the_limit_wins_over_the_host(self, tmp_path, version):
        memory = machine_memory(container(tmp_path, version, 2 * GIB, used=GIB // 2))
        assert memory == Memory(64 * GIB, 1536 * MIB, 2 * GIB)

    def test_file_cache_counts_as_available(self, tmp_path, version):
        root = container(tmp_path, version, 2 * GIB, used=2040 * MIB, cache=1940 * MIB)
        assert machine_memory(root).available == 1948 * MIB

    def test_no_limit_means_the_host(self, tmp_path, version):
        memory = machine_memory(container(tmp_path, version, None, used=GIB))
        assert memory == Memory(64 * GIB, 60 * GIB)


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
    found = usable_processors(tmp_path)
    assert (found.logical, found.physical, found.useful_threads) == (5, 3, threads)


def test_threads_beside_a_gpu_leave_room_only_where_there_is_none():
    machines = (16, 16, None), (16, 8, None), (16, 8, 4.5), (2, 2, None)
    spare = [Processors(*machine).threads_beside_a_gpu for machine in machines]
    assert spare == [14, 14, 2, 1]


def test_without_linux_there_are_portable_figures_or_none(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
    assert machine_memory(tmp_path).container_limit is None
    assert usable_processors(tmp_path).useful_threads == os.cpu_count()
    assert peak_resident_bytes(tmp_path) > 10 * MIB
    assert processor_name(tmp_path)
    assert process_memory(tmp_path).anonymous is None
    assert not evict_from_page_cache(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_this_process_is_measured():
    before = process_memory().resident
    held = mmap.mmap(-1, 64 * MIB)  # the heap may have as much free and resident
    np.frombuffer(held, np.uint8).fill(1)
    after = process_memory().resident
    assert after - before == pytest.approx(len(held), rel=0.25)
    assert peak_resident_bytes() >= after - MIB


def test_the_age_of_a_process_is_good_to_well_under_a_second():
    program = (
        "from headrace.platform.processors import *; time.sleep(0.2); print(process_age_seconds())"
    )
    started = time.perf_counter()
    age = float(subprocess.check_output([sys.executable, "-c", program]))
    assert 0.2 <= age <= time.perf_counter() - started + 0.02


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own folders")
def test_the_cache_folder_is_the_documented_one(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_folder() == tmp_path / ".cache/headrace"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "headrace"
