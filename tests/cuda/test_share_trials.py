import numpy as np
import pytest

from headrace.backends.cuda.offload.share_trials import ShareTrials


def mean_seconds(trials, costs, steps=3000):
    """Steps vary as their misses do."""
    seconds = []
    for noise in np.random.default_rng(0).lognormal(0, 0.15, steps):
        seconds.append(costs[trials.share] * noise)
        trials.record(seconds[-1])
    return np.mean(seconds)


@pytest.mark.parametrize("first", [0.0, 0.7])
def test_it_follows_a_machine_that_gets_busy_and_idle_again(first):
    trials = ShareTrials(first, 0.7 - first)
    for costs in {0.0: 1.0, 0.7: 1.7}, {0.0: 1.0, 0.7: 0.8}, {0.0: 1.0, 0.7: 4.0}:
        mean_seconds(trials, costs, 300)
        assert mean_seconds(trials, costs) < 1.05 * min(costs.values())


def test_noise_does_not_unseat_the_calibrated_share():
    assert mean_seconds(ShareTrials(0.7, 0.0), {0.7: 1.0, 0.0: 1.05}) < 1.02


@pytest.mark.parametrize("slow_steps", [0, 1])
def test_work_that_alternates_does_not_unseat_it(slow_steps):
    trials = ShareTrials(0.7, 0.0)
    for step in range(1000):
        trials.record(1.4 if step % 2 == slow_steps else 1.0)
        assert trials.winner == 0.7


@pytest.mark.parametrize("stalled", [0, 4, 6, 7, 20])
def test_one_stall_does_not_cost_a_reply_its_share(stalled):
    trials, costs, seconds = ShareTrials(0.8, 0.0), {0.8: 1.0, 0.0: 1.45}, []
    for step in range(256):
        seconds.append(costs[trials.share])
        trials.record(seconds[-1] + 30 * (step == stalled))
    assert np.mean(seconds) < 1.1


@pytest.mark.parametrize("slowdown", [1.5, 2.0])
def test_the_first_reply_on_a_busy_machine_is_near_the_best_share(slowdown):
    costs = {0.5: slowdown, 0.0: 1.0}
    best = mean_seconds(ShareTrials(0.0, 0.0), costs, 256)
    assert mean_seconds(ShareTrials(0.5, 0.0), costs, 256) < 1.05 * best


@pytest.mark.parametrize("stalled", range(12))
def test_a_brief_stall_does_not_end_a_trial_against_the_share(stalled):
    trials = ShareTrials(0.5, 0.0)
    for step in range(256):
        trials.record({0.5: 0.8, 0.0: 1.0}[trials.share] + 3 * (step == stalled))
        assert trials.winner == 0.5
