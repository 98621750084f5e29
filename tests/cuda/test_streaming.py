"""A prompt's experts set out a layer ahead of it, and those it does not choose are dropped."""

from collections import deque
from functools import partial

import numpy as np
import pytest
from support.cuda import gpu_runner, mixed_sizes, small_mixture
from support.emulation import EmulatedDevice
from support.forward import prefill, span_of, step
from support.tiny_models import load_model, random_tokens

from headrace.backends.cuda import batch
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

    def await_event(self, event):
        if event[0]:
            self.follow(event)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(routing, "STREAMING_LENGTH", 1)
    return load_model(small_mixture(tmp_path, layers=4).gguf)


def run(model, device, slots, *, interrupted=False, ram="all"):
    """The logits of the prompt and of steps that want other experts, and the prompt's traffic."""
    with gpu_runner(model, device, slots=slots, ram=ram, **SIZES) as runner:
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


@pytest.mark.parametrize("ram", ["all", 0.6])
def test_steps_may_come_while_a_layer_is_on_its_way(model, ram):
    logits, _ = run(model, SlowLink(), 0.7, interrupted=True, ram=ram)
    assert np.array_equal(logits, run(model, EmulatedDevice(), 1, interrupted=True)[0])


@pytest.mark.parametrize("chunk", [16, 32])
def test_layers_stream_from_ram_slots(tmp_path, monkeypatch, new_device, chunk):
    monkeypatch.setattr(routing, "STREAMING_LENGTH", 1)
    model, tokens = mixed_sizes(tmp_path, layers=6), random_tokens(24)
    device = SlowLink() if new_device is EmulatedDevice else new_device()
    sizes, streamed = SIZES | {"chunk": chunk}, []
    with gpu_runner(model, new_device(), **sizes) as runner:
        expected = prefill(runner, tokens)
    with gpu_runner(model, device, slots=0.5, ram=0.7, **sizes) as runner:
        assert np.array_equal(prefill(runner, tokens), expected)
        cold = runner.counters()

        def between():
            streamed.append(int((runner.residency()[2] == Tier.GPU).sum()))

        assert np.array_equal(prefill(runner, tokens, between=between), expected)
        assert (runner.counters() - cold).disk_bytes < cold.disk_bytes * 0.6
        first_of_layer_1 = -(-len(tokens) // chunk)
        assert streamed[first_of_layer_1] > streamed[0]


def test_dropping_changes_no_logit(model, new_device, monkeypatch):
    monkeypatch.setattr(batch, "short_prompt_tokens", lambda target: 0)  # they round differently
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
