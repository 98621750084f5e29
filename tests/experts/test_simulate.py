import json
import resource
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
from support.expert_files import ExpertFile

from headrace.cli.main import main
from headrace.errors import RequestError
from headrace.experts.layout import least_slot_bytes
from headrace.experts.simulation import decode_fetches, replay, simulate
from headrace.experts.trace import read_trace


@pytest.fixture
def recorded(tmp_path, open_store):
    """A prompt and 60 tokens of skewed routing, through a store of 12 slots."""
    file = ExpertFile(tmp_path / "experts.bin", (5000, 9000, 5000), experts=16)
    store = open_store(file, 12, trace=tmp_path / "trace.jsonl")
    rng, popularity = np.random.default_rng(0), 1 / np.arange(1, 17)
    for layer in file.layers:
        file.fetch_checked(store, layer, list(range(9)), clock=20, heat=0.5)
    for clock in range(21, 81):
        for layer in file.layers:
            experts = rng.choice(16, 2, replace=False, p=popularity / popularity.sum())
            file.fetch_checked(store, layer, experts, clock)
    store.close()
    return tmp_path / "trace.jsonl", store.counters(), least_slot_bytes(file.layers, 12)


def test_a_replay_misses_exactly_what_the_store_missed(recorded):
    path, counters, slot_bytes = recorded
    trace = read_trace(path)
    assert trace.slot_bytes == slot_bytes and trace.disk_rate > 0
    assert replay(trace, slot_bytes, "headrace").sum() == counters.disk_reads
    assert decode_fetches(trace).tolist() == [False] * 3 + [True] * 180


def test_the_baselines_give_the_textbook_counts(tmp_path, open_store):
    file = ExpertFile(tmp_path / "experts.bin", (100,))
    store = open_store(file, 3, trace=tmp_path / "trace")
    for clock, expert in enumerate([1, 2, 3, 4, 1, 2, 5, 1, 2, 3, 4, 5]):
        file.fetch_checked(store, 0, [expert], clock)
    store.close()
    trace = read_trace(tmp_path / "trace")
    assert [replay(trace, trace.slot_bytes, name).sum() for name in ("lru", "optimal")] == [10, 7]


def test_more_memory_is_faster_and_the_policy_lies_between_lru_and_the_optimum(recorded):
    points = simulate(read_trace(recorded[0]), 1e6, shares=(0.2, 0.4, 0.6)).points
    speeds = [point.outcomes["headrace"].tokens_per_second for point in points]
    assert speeds == sorted(set(speeds))
    for point in points:
        lru, ours, best = (point.outcomes[name].hit_rate for name in ("lru", "headrace", "optimal"))
        assert lru < ours < best


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["simulate", *map(str, arguments)])
    assert not exit.value.code
    return capsys.readouterr().out


def test_the_command_prints_a_table_json_and_a_picture(recorded, tmp_path, capsys):
    table = run(capsys, recorded[0], "--disk", "2GiB/s", "--svg", tmp_path / "plot.svg")
    assert "60 generated tokens" in table and "2GiB/s (as given)" in table and "####" in table
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}polyline")) == 6
    assert json.loads(run(capsys, recorded[0], "--json"))["points"][-1]["share"] == 1


def test_a_trace_that_was_cut_off_or_resaved_still_reads(recorded):
    path = recorded[0]
    lines = path.read_text().splitlines()
    path.write_bytes("\r\n".join([*lines[:50], "", lines[50][:9]]).encode("utf-16"))
    assert len(read_trace(path).layers) == 49


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("headrace-routing", "other", "not a routing trace"),
        ('"version":1', '"version":2', "not a version 1"),
        ('"experts":16', '"experts":3', "damaged"),
        ('"experts":16', '"experts":1000000000000', "damaged"),
        ("[0,20,", "[9,20,", "damaged"),
        ("[0,20,", "[0,", "damaged"),
        ("[0,20,", "oops", "damaged"),
        ("0.5,0.5", "0.5", "damaged"),
    ],
)
def test_a_damaged_trace_is_refused(recorded, old, new, message):
    path = recorded[0]
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(RequestError, match=message):
        read_trace(path)


def test_a_trace_is_read_as_a_stream(recorded):
    path = recorded[0]
    header, *fetches, closing = path.read_text().splitlines(keepends=True)
    with path.open("w") as file:
        file.writelines([header, *(" " * 400_000 + fetch for fetch in fetches), closing])
    assert path.stat().st_size > 64 << 20
    tracemalloc.start()
    try:
        assert len(read_trace(path).layers) == len(fetches)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_write_that_fails_stops_the_trace_and_not_the_run(tmp_path, open_store, caplog):
    file, path = ExpertFile(tmp_path / "experts.bin", (100,)), tmp_path / "trace"
    store = open_store(file, 4, trace=path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        for clock in range(1000):
            file.fetch_checked(store, 0, [1, 2], clock)
        store.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    [warning] = caplog.messages
    assert str(path) in warning and 0 < len(read_trace(path).layers) < 1000
