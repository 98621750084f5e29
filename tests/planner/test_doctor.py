import json
import os
import re

import pytest

from headrace.cli.main import main
from headrace.experts.store import DiskSeconds, ExpertStore
from headrace.planner.bandwidth import disk_bandwidth
from headrace.sizes import MIB


def doctor(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["doctor", "--json", *map(str, arguments)])
    assert not exit.value.code
    return json.loads(capsys.readouterr().out)


def test_doctor_measures_and_carries_on_past_what_fails(tmp_path, capsys):
    (tmp_path / "small").write_bytes(b"x")
    findings = doctor(capsys, tmp_path / "small")
    assert "too small" in findings.pop("Disk reads")
    assert not any(finding.startswith("failed") for finding in findings.values()), findings
    assert re.match(r"[\d.]+ GB/s", findings["Memory reads"])


def test_the_disk_probe_reads_no_range_twice(tmp_path):
    (tmp_path / "sample").write_bytes(os.urandom(6 * MIB))
    found = disk_bandwidth(tmp_path / "sample", part_bytes=MIB // 4, at_once=2, seconds=600)
    assert found.nbytes == 6 * MIB and found.rate > 0


def test_a_stall_does_not_set_the_disks_rate(tmp_path, monkeypatch):
    def seconds(store):
        """A second for each MiB, after a stall of a minute."""
        return DiskSeconds(60 + store.counters().disk_bytes / MIB, 0)

    (tmp_path / "sample").write_bytes(os.urandom(6 * MIB))
    monkeypatch.setattr(ExpertStore, "seconds", seconds)
    found = disk_bandwidth(tmp_path / "sample", part_bytes=MIB // 4, at_once=1, seconds=0)
    assert found.rate == MIB
