"""A prompt's way through several GPUs, for which scripted and NumPy backends stand in."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from support.engines import Reply, ask
from support.scripted import FakeBackend, hollow_model, small_capacity
from support.tiny_models import load_model, quick_model, random_tokens

from headrace.backends.placement import Placement
from headrace.backends.reference.backend import ReferenceBackend
from headrace.engine import Engine
from headrace.engine.model_runner import ModelRunner
from headrace.engine.requests import Failed, Request
from headrace.engine.speculative.mtp import MtpDrafter
from headrace.engine.speculative.speculator import Speculator

CAPACITY = small_capacity(chunk=32, pass_tokens=64)
MODEL = hollow_model(1000, hybrid=True, layers=9)


def logits_after(history):
    return np.eye(1, 1000, sum(history) % 1000, np.float32)[0]


def scripted(before, host_layers=0):
    """GPUs of two, six and one layers. `before` gets the backend's number, the host's being 0."""
    backends = [FakeBackend(CAPACITY, logits_after, lambda k, n=n: before(n, k)) for n in range(4)]
    for gpu in backends[1:]:
        gpu.most_prefills = 1
    return ModelRunner(MODEL, CAPACITY, *backends, host_layers=host_layers, cuts=(2, 8))


def test_every_gpu_is_kept_busy_whatever_its_number_of_layers():
    launches, prompt = [], list(range(1, 642))
    runner = scripted(lambda number, kind: kind == "piece" and launches.append(number))
    with Engine(runner) as engine:
        assert ask(engine, Request(prompt, max_tokens=1)).ids == [sum(prompt) % 1000]
    # Once the first part has reached it, the GPU with the most work never waits for long.
    busiest = [at for at, number in enumerate(launches) if number == 2]
    assert len(busiest) == 6 * 20 and max(b - a for a, b in pairwise(busiest)) <= 4
    between = launches[busiest[0] : busiest[-1]]
    assert (between.count(1), between.count(3)) == (2 * 18, 18)


@pytest.mark.parametrize("host_layers", [0, 1])
def test_a_failure_on_one_gpu_frees_them_all_and_keeps_the_finished_passes(host_layers):
    prompt, pieces = [token % 1000 for token in range(1500)], []

    def before(number, kind):
        pieces.extend([kind] * (number == 2))
        if number == 2 and len(pieces) == 6 * 36:
            raise RuntimeError("a fault")

    runner = scripted(before, host_layers)
    with Engine(runner) as engine:
        engine.submit(Request(prompt, max_tokens=1), failed := Reply())
        assert isinstance(failed.ending, Failed)
        assert not any(backend.prefills for backend, _ in runner.stages)
        again = ask(engine, Request(prompt, max_tokens=1))
    assert again.ids == [sum(prompt) % 1000]
    assert again.stats.cached_tokens == runner.longest_pass == 1024


@pytest.mark.parametrize("streams", [False, True])
def test_scores_drafts_and_snapshots_are_those_of_one_device(tmp_path, streams):
    model = load_model(quick_model(tmp_path, num_hidden_layers=4, mtp_num_hidden_layers=1))
    tokens, capacity = random_tokens(140), replace(CAPACITY, context=256, pages=4)

    def run(host_layers, *cuts):
        placements = [Placement(s, capacity) for s in model.stages(host_layers, *cuts, mtp=True)]
        backends = [ReferenceBackend(each) for each in placements if each.stage.layers]
        if cuts and streams:  # one backend has the caches of both, as if they had been sent back
            backends[:2] = [ReferenceBackend(Placement(model.stages(cuts[0])[0], capacity))] * 2
            backends[1].placement = replace(placements[1], streamed=placements[0].stage.layers)
        runner = ModelRunner(
            model, capacity, *backends, host_layers=host_layers, cuts=cuts, mtp=True
        )
        with Engine(runner, speculator=Speculator("mtp", 2, MtpDrafter(runner))) as engine:
            first = ask(engine, Request(tokens, max_tokens=6, snapshots=[70]))
            second = ask(engine, Request(tokens[:90], max_tokens=6))
            assert second.stats.cached_tokens == 70 and first.stats.drafted_tokens
            return first.ids, second.ids, engine.logits(tokens)

    (*ids, logits), (*expected_ids, expected) = run(1, 2, 3), run(None)
    assert ids == expected_ids
    np.testing.assert_allclose(logits, expected, atol=1e-4)
