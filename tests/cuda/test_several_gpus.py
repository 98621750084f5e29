"""Layers split over two devices. On a GPU, both are the same card."""

from contextlib import closing

import numpy as np
import pytest
from support.adapters import adapted_model, random_adapter
from support.cuda import gpu_runner, small_mixture
from support.emulation import EmulatedDevice
from support.forward import (
    logit_error,
    prefill,
    prefill_then_decode,
    reference_logits,
    span_of,
    step,
)
from support.late_device import LateDevice
from support.pooled import embedding_gguf
from support.tiny_models import TinyModel, load_model, random_tokens
from support.vision import SeeingModel, picture, reply_to

from headrace.engine import Engine
from headrace.experts.counters import Tier
from headrace.vision.encoder import ImageEncoder

TOKENS = random_tokens(22)
EMULATED_SLOWLY = pytest.mark.parametrize(
    "new_device",
    [pytest.param("emulated", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(small_mixture(tmp_path_factory.mktemp("model"), layers=4).gguf)


@pytest.fixture
def two_devices(new_device):
    make = LateDevice if new_device is EmulatedDevice else new_device
    return lambda: [make(), make()]


def test_two_devices_give_the_logits_of_one_at_every_budget(model, new_device, two_devices):
    with gpu_runner(model, new_device(), chunk=16) as runner:
        expected = prefill_then_decode(runner, TOKENS, 2)
    for budgets in {}, {"slots": 0.5}, {"slots": 0, "ram": "least"}:
        with gpu_runner(model, two_devices(), cuts=(2,), chunk=16, **budgets) as runner:
            assert np.array_equal(prefill_then_decode(runner, TOKENS, 2), expected), budgets
            assert [bool(gpu.counters().link_bytes) for gpu in runner.gpus] == [bool(budgets)] * 2
            assert runner.counters().uses == sum(gpu.counters().uses for gpu in runner.gpus)
            residency = runner.residency()
            assert sorted(residency) == [0, 1, 2, 3]
            assert budgets or all((row == Tier.GPU).all() for row in residency.values())


def test_the_cpu_runs_layers_and_misses_for_both(model, new_device, two_devices):
    def run(device, *cuts):
        options = {"host_layers": 1, "chunk": 16, "slots": 0, "cpu_share": 1.0}
        with gpu_runner(model, device, cuts=cuts, **options) as runner:
            prefill(runner, TOKENS[:5])
            for gpu in runner.gpus:
                gpu.slots.empty()
            logits = step(runner, [span_of(runner, 0, 5, 1)], TOKENS[5:6])
            assert all(gpu.counters().cpu_assists for gpu in runner.gpus)
            return logits

    assert np.array_equal(run(two_devices(), 3), run(new_device()))


@EMULATED_SLOWLY
@pytest.mark.parametrize("kind", ["adapted", "embedding"])
def test_a_dense_model_streams_through_the_first(new_device, two_devices, tmp_path, kind):
    tiny, tokens = TinyModel(tmp_path, "qwen3", num_hidden_layers=3), random_tokens(35)
    if kind == "adapted":
        model = adapted_model(tiny.gguf, random_adapter(tiny))
    else:
        model = load_model(embedding_gguf(tiny))
    options = {"host_layers": 1, "cuts": (2,), "layer_buffers": 1, "sequences": 1}
    with gpu_runner(model, two_devices(), **options) as runner:
        assert [len(stage.layers) for _, stage in runner.prefill_stages(33)] == [2, 1]
        logits = prefill_then_decode(runner, tokens, 2)
    assert logit_error(logits, reference_logits(model, tokens)) < 0.03


@EMULATED_SLOWLY
def test_an_image_turns_the_positions_on_both(new_device, two_devices, tmp_path):
    seeing = SeeingModel(tmp_path, full_attention_interval=1, layer_types=["full_attention"] * 2)
    model = load_model(seeing.gguf)
    options = {"cuts": (1,), "context": 64, "chunk": 21, "sequences": 1}
    with (
        closing(ImageEncoder(model.tower, 1)) as encoder,
        gpu_runner(model, two_devices(), encoder=encoder, **options) as runner,
        Engine(runner) as engine,
    ):
        reply = reply_to(engine, picture())
    assert seeing.error(reply, picture()) < 0.01
