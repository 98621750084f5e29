"""YaRN against transformers, from both containers."""

import gguf
import pytest
from support.forward import cpu_logits, logit_error, median_error, reference_logits
from support.tiny_models import TinyModel, load_model, random_tokens

TOKENS = random_tokens(80)
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
GGUF_KEYS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "truncate": "yarn_truncate",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
}


def as_gguf(tiny, scaling):
    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        for name in GGUF_KEYS.keys() & scaling:
            kind = gguf.GGUFValueType.get_type(scaling[name])
            writer.add_key_value(f"qwen3.rope.scaling.{GGUF_KEYS[name]}", scaling[name], kind)
        if "mscale_all_dim" in scaling:
            writer.add_rope_scaling_yarn_log_mul(0.1 * scaling["mscale_all_dim"])

    return tiny.write_gguf("yarn.gguf", edit=edit)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"truncate": False},
        {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.5},
        {"mscale": 0.7, "mscale_all_dim": 0.7},
        {"mscale": 1.0, "mscale_all_dim": 0.3},
    ],
    ids=str,
)
def test_yarn_matches_transformers(settings, tmp_path):
    tiny = TinyModel(tmp_path, "qwen3", rope_scaling=YARN | settings, num_hidden_layers=1)
    expected, paths = tiny.expected_logits(TOKENS), [tiny.safetensors]
    if settings.get("mscale") == settings.get("mscale_all_dim"):  # GGUF has one key for both
        paths.append(as_gguf(tiny, YARN | settings))
    for model in map(load_model, paths):
        assert not model.notes
        assert logit_error(reference_logits(model, TOKENS), expected) < 5e-4
        assert logit_error(cpu_logits(model, TOKENS), expected) < 5e-3

    other = None if not settings else YARN
    unlike = TinyModel(tmp_path / "other", "qwen3", rope_scaling=other, num_hidden_layers=1)
    assert median_error(reference_logits(load_model(unlike.safetensors), TOKENS), expected) > 0.01


@pytest.mark.parametrize(("factor", "context"), [(4.0, 4096), (64.0, 16384)])
def test_yarn_lengthens_the_context(factor, context, tmp_path):
    """Qwen's instructions add it to a config, and leave the longest position as it was."""
    scaling = YARN | {"factor": factor}
    tiny = TinyModel(tmp_path, "qwen3", rope_scaling=scaling, num_hidden_layers=1)
    for path in tiny.safetensors, as_gguf(tiny, scaling):
        assert load_model(path).trained_context == context
