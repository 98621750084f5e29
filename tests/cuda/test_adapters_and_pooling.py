"""Models that are rewritten, or that have no head, on the existing kernels."""

import pytest
from support.adapters import adapted_model, random_adapter
from support.cuda import gpu_runner
from support.forward import logit_error, prefill_then_decode, reference_logits
from support.pooled import embedding_gguf
from support.tiny_models import TinyModel, load_model, random_tokens

BOUND = 0.01
TOKENS = random_tokens(9)


@pytest.mark.parametrize(
    ("new_device", "architecture"),
    [
        ("emulated", "qwen35moe"),
        pytest.param("emulated", "gemma3", marks=pytest.mark.slow),
        *(pytest.param("gpu", one, marks=pytest.mark.gpu) for one in ("qwen35moe", "gemma3")),
    ],
    indirect=["new_device"],
)
def test_an_adapted_model_matches_the_reference(new_device, tmp_path, architecture):
    tiny = TinyModel(tmp_path, architecture, num_hidden_layers=2)
    model = adapted_model(tiny.gguf, random_adapter(tiny))
    with gpu_runner(model, new_device(), slots=0.5, chunk=4, sequences=1) as runner:
        logits = prefill_then_decode(runner, TOKENS, 2)
    assert logit_error(logits, reference_logits(model, TOKENS)) < BOUND


def test_an_embedding_model_matches_the_reference(new_device, tmp_path):
    model = load_model(embedding_gguf(TinyModel(tmp_path, "qwen3", num_hidden_layers=1)))
    with gpu_runner(model, new_device(), sequences=1) as runner:
        hidden = prefill_then_decode(runner, TOKENS, 2)
    assert hidden.shape[1] == model.streams[-1].width
    assert logit_error(hidden, reference_logits(model, TOKENS)) < BOUND
