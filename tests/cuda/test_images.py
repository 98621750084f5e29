"""An image's embeddings and rotary positions on the GPU, against transformers."""

from contextlib import closing

import pytest
from support.cuda import gpu_runner
from support.tiny_models import load_model
from support.vision import SeeingModel, picture, reply_to

from headrace.engine import Engine
from headrace.vision.encoder import ImageEncoder


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return SeeingModel(tmp_path_factory.mktemp("seeing"))


def test_a_prompt_with_an_image_and_its_steps(seeing, new_device):
    model = load_model(seeing.gguf)
    with (
        closing(ImageEncoder(model.tower, 1)) as encoder,
        gpu_runner(model, new_device(), context=64, chunk=20, encoder=encoder) as runner,
        Engine(runner) as engine,
    ):
        reply = reply_to(engine, picture())
    assert seeing.error(reply, picture()) < 0.01
