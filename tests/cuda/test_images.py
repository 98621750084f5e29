"""An image's embeddings and rotary positions on the GPU, against transformers."""

from contextlib import closing

import pytest
from support.cuda import gpu_runner
from support.tiny_models import load_model
from support.vision import SeeingModel, picture, reply_to

from headrace.engine import Engine
from headrace.vision.encoder import ImageEncoder

# Flash-Next's attention is Qwen3.5's behind an indexer, and one such layer is quick to emulate.
ONE_LAYER = {
    "num_hidden_layers": 1,
    "mtp_num_hidden_layers": 0,
    "full_attention_interval": 1,
    "layer_types": ["full_attention"],
    "ple_layer_ids": [],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


@pytest.mark.parametrize(
    ("new_device", "architecture", "sizes"),
    [
        ("emulated", "qwen4exp", ONE_LAYER | {"indexer_budget": 16}),
        pytest.param("gpu", "qwen4exp", ONE_LAYER | {"indexer_budget": 16}, marks=pytest.mark.gpu),
        pytest.param("gpu", "qwen35moe", {}, marks=pytest.mark.gpu),
    ],
    indirect=["new_device"],
)
def test_a_prompt_with_an_image_and_its_steps(tmp_path, new_device, architecture, sizes):
    seeing = SeeingModel(tmp_path, architecture, **sizes)
    model = load_model(seeing.gguf)
    with (
        closing(ImageEncoder(model.tower, 1)) as encoder,
        gpu_runner(
            model, new_device(), context=64, chunk=21, sequences=1, encoder=encoder
        ) as runner,
        Engine(runner) as engine,
    ):
        reply = reply_to(engine, picture())
    assert seeing.error(reply, picture()) < 0.01
