"""A prompt's experts set out a layer ahead of it, and those it does not choose are dropped."""

from collections import deque
from functools import partial

import numpy as np
import pytest
from support.cuda import gpu_runner, small_mixture
from support.emulation import EmulatedDevice
from support.forward import prefill, span_of, step
from support.tiny_models import load_model

from headrace.backends.cuda.ops.moe import routing
from headrace.experts.counters import Tier

TOKENS = [7] * 40  # so alike that they leave experts unchosen
SIZES = {"context": 64, "chunk": 48, "sequences": 2}


class SlowLink(EmulatedDevice):
    """A second stream's kernels run only when the first has to wait for them."""

    def new_stream(self, *, urgent=False):
        return deque()

    def launch(self, kernel, grid, arguments, stream=None, **options):
        if stream is None or "StageGuesses" in kernel.struct:
            super().launch(kernel, grid, arguments, **options)
        else:
            stream.append(partial(super().launch, kernel, grid, arguments))

    def record(self, event, stream=None, **options):
        event[:] = [(stream, stream[-1] if stream else None)]

    def follow(self, event, stream=None):
        queue, last = event[0]
        while last and last in queue:
            queue.popleft()()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(routing, "STREAMING_LENGTH", 1)
    return load_model(small_mixture(tmp_path, layers=4).gguf)


def run(model, device, slots, *, interrupted=False):
    """The logits of the prompt and of steps that want other experts, and the prompt's traffic."""
    with gpu_runner(model, device, slots=slots, **SIZES) as runner:
        assert bool(runner.gpu.slots.stream) == (slots < 1)
        steps = []

        def other_step():
            steps.append(step(runner, [span_of(runner, 1, len(steps), 1)], [len(steps)]))

        logits = prefill(runner, TOKENS, between=other_step if interrupted else lambda: None)
        moved = runner.counters().link_bytes
        while len(steps) < 6:
            other_step()
        return np.concatenate([logits, *steps]), moved


def test_only_chosen_experts_cross_a_slow_link(model, monkeypatch):
    resident, _ = run(model, EmulatedDevice(), 1)
    logits, moved = run(model, SlowLink(), 0.7)
    assert np.array_equal(logits, resident)
    assert moved < run(model, EmulatedDevice(), 0.7)[1]
    monkeypatch.setattr(routing, "STREAMING_LENGTH", 1000)
    assert moved == run(model, EmulatedDevice(), 0.7)[1]


def test_steps_may_come_while_a_layer_is_on_its_way(model):
    logits, _ = run(model, SlowLink(), 0.7, interrupted=True)
    assert np.array_equal(logits, run(model, EmulatedDevice(), 1, interrupted=True)[0])


def test_dropping_changes_no_logit(model, new_device):
    logits, _ = run(model, new_device(), 0.7)
    with gpu_runner(model, new_device(), **SIZES | {"chunk": 32}) as apart:
        assert np.array_equal(logits[: len(TOKENS)], prefill(apart, TOKENS))
    assert np.array_equal(logits, run(model, new_device(), 1)[0])


def test_a_layer_that_the_prompt_never_runs_is_dropped(model):
    with gpu_runner(model, SlowLink(), slots=0.7, **SIZES) as runner:
        gpu, span = runner.gpu, span_of(runner, 0, 0, len(TOKENS))
        open_pass, layer = gpu.begin_prefill(span, span.length), model.layers[0]
        open_pass.run(layer, span, runner.lookups(layer, TOKENS))
        assert (runner.residency()[1] == Tier.GPU).all()
        moved = runner.counters().link_bytes
        open_pass.close()
        assert not (runner.residency()[1] == Tier.GPU).any()
        assert runner.counters().link_bytes == moved > 0
