"""A short chunk after a long history, whose keys are split among programs."""

import pytest
from support.cuda import gpu_runner
from support.families.windowed import FULL, SLIDING
from support.forward import prefill, reference_logits, token_errors
from support.tiny_models import TinyModel, load_model, random_tokens

from headrace.backends.cuda.ops.attention import op


def check(device, tiny, history, appended, kv_type="f16"):
    """Returns the most splits that were launched."""
    model, tokens = load_model(tiny.gguf), random_tokens(history + appended)
    device.target, launch, splits = device.target._replace(multiprocessors=132), device.launch, []

    def noting(kernel, grid, *arguments, **options):
        splits.extend(grid[2:] * (getattr(kernel, "function", "") == "flash_attention"))
        launch(kernel, grid, *arguments, **options)

    sizes = {"context": len(tokens), "chunk": history, "sequences": 1, "kv_type": kv_type}
    with gpu_runner(model, device, **sizes) as runner:
        prefill(runner, tokens[:history])
        device.launch = noting
        logits = prefill(runner, tokens[history:], start=history)
    expected = reference_logits(model, tokens, kv_type=kv_type)[history:]
    assert token_errors(logits, expected).max() < 0.03
    return max(splits)


@pytest.mark.parametrize(
    ("architecture", "options", "kv_type"),
    [
        ("qwen35", {"num_hidden_layers": 2}, "q8"),
        ("gpt-oss", {"layer_types": [SLIDING, FULL], "num_experts_per_tok": 4}, "f16"),
    ],
)
def test_a_share_may_be_empty_or_lie_after_a_token(
    new_device, tmp_path, monkeypatch, architecture, options, kv_type
):
    monkeypatch.setattr(op, "LEAST_SPLIT_KEYS", 12)
    tiny = TinyModel(tmp_path, architecture, num_attention_heads=2, **options)
    assert check(new_device(), tiny, 58, 12, kv_type) == 5


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "kv_type"), [(64, "f16"), (256, "f16"), (256, "q8")])
def test_real_lengths(real_gpu, tmp_path, head_dim, kv_type):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 1}
    tiny = TinyModel(tmp_path, "qwen3", head_dim=head_dim, max_position_embeddings=4096, **sizes)
    assert check(real_gpu(), tiny, 3000, 100, kv_type) == 3
