"""Sharing executables among graphs, and choosing the CPU's share."""

from time import perf_counter

import numpy as np
import pytest
from support.cuda import gpu_runner, small_mixture
from support.emulation import EmulatedDevice
from support.forward import span_of, step
from support.tiny_models import load_model

from headrace.backends.cuda.offload import calibration
from headrace.backends.cuda.runtime.graphs import Graphs
from headrace.backends.cuda.runtime.launcher import Launch


@pytest.fixture(autouse=True)
def no_stored_calibrations(monkeypatch, tmp_path):
    monkeypatch.setattr("platform.node", lambda: str(tmp_path))


def test_shared_executables_give_the_same_logits(new_device, tmp_path):
    model, said = load_model(small_mixture(tmp_path).gguf), []

    def run(dedup):
        options = {"context": 64, "graph_dedup": dedup, "report": said.append}
        with gpu_runner(model, new_device(), **options) as runner:
            steps = [step(runner, [span_of(runner, 0, 0, n)], [3] * n) for n in (2, 1, 3, 1)]
            return np.concatenate(steps), runner.gpu.steps.graphs

    (expected, apart), (found, shared) = run("off"), run("coarse")
    assert np.array_equal(found, expected)
    assert apart.executables == 3
    assert shared.executables == 2 + shared.refusals.total()  # a lone token needs fewer kernels
    assert shared.describe() in said


def test_a_profiled_step_times_every_kernel_and_gives_the_same_logits(new_device, tmp_path):
    with gpu_runner(load_model(small_mixture(tmp_path).gguf), new_device(), context=64) as runner:
        logits = []

        def run():
            logits.append(step(runner, [span_of(runner, 0, 0, 2)], [3, 4]))

        run()
        started = perf_counter()
        laps = runner.gpu.profile_step(run)
        assert 0 < sum(lap.seconds for lap in laps) < perf_counter() - started
    assert np.array_equal(*logits)
    assert [lap.label for lap in laps[-3:]] == ["head", "sampling", "sampling"]


def test_a_refused_update_is_counted_and_falls_back():
    ran, graphs = [], Graphs(EmulatedDevice(), "exact")
    launches = [Launch("", "kernel", 0, (1, 1, 1), [])]
    graphs.add("short", [lambda: ran.append("a")], launches)
    graphs.add("long", [lambda: ran.append("b")] * 2, launches)
    graphs.add("twin", [lambda: ran.append("c")] * 2, launches)
    for key in "short", "twin", "long":
        graphs.replay(key)
    assert "".join(ran) == "accbb"
    assert graphs.describe() == (
        "3 graphs share 2 executables; refused updates: "
        "1 CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED."
    )


@pytest.mark.parametrize(
    ("fetch", "compute", "shares"),
    [
        (40e-6, 120e-6, (0, 0)),
        (50e-6, 50e-6, (0.5, 0)),
        (300e-6, 100e-6, (0.75, 0.75)),
        (1e-3, 50e-6, (0.9, 0.9)),
    ],
)
def test_calibration_recovers_the_costs_and_keeps_them(
    tmp_path, monkeypatch, fetch, compute, shares
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fetched = set()

    def imitated_step(hidden, cpu_share):
        misses = 3 if hidden.tobytes() in fetched else 50
        if not cpu_share:
            fetched.add(hidden.tobytes())
        return calibration.Timed(2e-3 + misses * (compute if cpu_share else fetch), misses)

    costs = calibration.miss_costs(imitated_step, 16, "a machine")
    assert costs == pytest.approx((fetch, compute))
    assert (costs.best_share(resident=0.2), costs.best_share(resident=0.9)) == shares
    assert calibration.miss_costs(None, 16, "a machine") == costs


def test_calibrating_leaves_no_trace(new_device, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "MOST_TRIALS", 2)
    monkeypatch.setattr(calibration, "LIKENESS", 0.0)
    model, said = load_model(small_mixture(tmp_path).gguf), []

    def run(cpu_share):
        options = {"context": 64, "slots": 0.7, "cpu_share": cpu_share, "report": said.append}
        with gpu_runner(model, new_device(), **options) as runner:
            runner.gpu.cpu_share.share, runner.gpu.cpu_share.rival = 0.0, None
            return step(runner, [span_of(runner, 0, 0, 2)], [3, 4])

    assert np.array_equal(run(None), run(0.0))
    assert sum("on the CPU, which gets" in line for line in said) == 1


def test_a_card_on_another_link_is_calibrated_again(new_device, tmp_path, monkeypatch):
    settings = []
    monkeypatch.setattr(calibration, "miss_costs", lambda *given, in_ram: settings.append(given[2]))
    model = load_model(small_mixture(tmp_path).gguf)
    with gpu_runner(model, new_device(), context=64, slots=0.7) as runner:
        assert runner.gpu.slots.link_bandwidth() > 0
        for rate in 25e9, 22e9, 3.2e9:
            monkeypatch.setattr(runner.gpu.slots, "link_bandwidth", lambda rate=rate: rate)
            runner.gpu.cpu_share.calibrate(runner.gpu)
    assert settings[0] == settings[1] != settings[2]
