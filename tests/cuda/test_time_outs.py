"""A wait that times out fails its own step or chunk, and leaves nothing behind for the next."""

import time

import numpy as np
import pytest
from support.cuda import gpu_runner, small_mixture
from support.forward import prefill, span_of, step
from support.tiny_models import load_model, random_tokens

from headrace.backends.cuda.offload import watchdog
from headrace.errors import InferenceError

PATIENCE = 0.5
SIZES = {"context": 64, "chunk": 32, "sequences": 2, "slots": 0.7}


def one_step(runner):
    return step(runner, [span_of(runner, 0, 0, 1)], [7])


def one_prompt(runner):
    return prefill(runner, random_tokens(12))


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "PATIENCE_SECONDS", PATIENCE)
    return load_model(small_mixture(tmp_path).gguf)


@pytest.mark.parametrize(
    ("work", "options"),
    [(one_step, {"ram": "least"}), (one_prompt, {"ram": "least"}), (one_step, {"cpu_share": 1.0})],
)
def test_a_host_that_does_not_answer_fails_only_that_work(model, new_device, work, options):
    with gpu_runner(model, new_device(), **SIZES, **options) as runner:
        expected = work(runner)
        runner.gpu.slots.empty()
        with pytest.MonkeyPatch.context() as stalled:
            stalled.setattr(runner.gpu.host, "wake", lambda: None)
            with pytest.raises(InferenceError, match="gave up waiting"):
                work(runner)
        assert np.array_equal(work(runner), expected)


@pytest.mark.parametrize("options", [{"ram": "least"}, {"cpu_share": 1.0}])
def test_a_step_beside_a_prompt_is_not_blamed_for_its_time_out(model, new_device, options):
    with gpu_runner(model, new_device(), **SIZES, **options) as runner:
        expected, steps = one_step(runner), []
        runner.gpu.slots.empty()
        stalled = pytest.MonkeyPatch()
        stalled.setattr(runner.gpu.host, "wake", lambda: None)

        def between():
            stalled.undo()
            steps.append(one_step(runner))

        with pytest.raises(InferenceError, match="gave up waiting"):
            prefill(runner, random_tokens(12), sequence=1, between=between)
        assert len(steps) == 1
        assert np.array_equal(steps[0], expected)


def test_a_step_spends_its_patience_once_however_many_waits_it_has(model, new_device, monkeypatch):
    with gpu_runner(model, new_device(), ram="least", **SIZES) as runner:
        monkeypatch.setattr(runner.gpu.host, "wake", lambda: None)
        started = time.monotonic()
        with pytest.raises(InferenceError):
            one_step(runner)
        assert PATIENCE * 0.9 < time.monotonic() - started < PATIENCE * len(model.layers)


def test_a_notice_that_never_comes_fails_the_step(model, new_device, monkeypatch):
    device = new_device()
    launch, elsewhere = device.launch, device.allocate(4096)

    def misdirected(kernel, grid, arguments, *more, **options):
        if getattr(kernel, "struct", "").startswith("Route<"):
            arguments = list(arguments)
            at = kernel.fields.index("notices")
            arguments[at] = arguments[at] and elsewhere
        launch(kernel, grid, arguments, *more, **options)

    monkeypatch.setattr(device, "launch", misdirected)
    with gpu_runner(model, device, **SIZES) as runner:
        with pytest.raises(InferenceError, match="gave up waiting"):
            one_step(runner)
        after = step(runner, [span_of(runner, 0, 0, 2)], [3, 4])  # two tokens need no notices
    with gpu_runner(model, new_device(), **SIZES) as runner:
        assert np.array_equal(after, step(runner, [span_of(runner, 0, 0, 2)], [3, 4]))
