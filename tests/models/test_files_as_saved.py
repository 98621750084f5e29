"""Files that other tools write give the logits of the plain file, bit for bit."""

import numpy as np
import pytest
from support.forward import reference_logits
from support.refusals import assert_refused
from support.tiny_gguf import write_gguf
from support.tiny_models import TinyModel, load_model, random_tokens

TOKENS = random_tokens(12)
SPARE = np.ones(4, np.float32)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("saved"), "qwen35moe", num_hidden_layers=2)


def assert_same(path, plain):
    found, expected = (reference_logits(load_model(each), TOKENS) for each in (path, plain))
    assert np.array_equal(found, expected)


def test_ollamas_blob(tiny, tmp_path):
    tensors = {name.replace("dt.bias", "dt"): values for name, values in tiny.gguf_tensors.items()}
    tensors |= dict.fromkeys(["v.blk.0.ln1.weight", "mm.0.weight", "mtp.fc.weight"], SPARE)
    tensors["blk.1.attn_q.input_scale"] = SPARE
    config = tiny.config | {"num_key_value_heads": [0, 2]}

    def blob(reordered):
        path = tmp_path / f"sha256-{reordered:064}"
        flag = "qwen35moe.ssm.v_head_reordered", bool(reordered)
        return write_gguf(path, "qwen35moe", config, tensors, edit=lambda w: w.add_bool(*flag))

    assert_same(blob(1), tiny.gguf)
    assert not any(getattr(op, "tiled", False) for op in load_model(blob(0)).stages()[0].ops)


@pytest.mark.parametrize(
    ("prefix", "head"),
    [
        ("model.language_model.language_model.language_model.", ""),
        ("language_model.model.", "language_model."),
        ("base_model.model.model.", "base_model.model."),
        ("", ""),
    ],
)
def test_any_prefix_and_harmless_tensors(tiny, prefix, head):
    weights = {
        name.replace("model.", prefix).replace("lm_head", f"{head}lm_head"): values
        for name, values in tiny.weights.items()
    }
    attention = f"{prefix}layers.1.self_attn"
    harmless = [f"{attention}.{name}" for name in ("q_scale", "kv_scale", "k_zero_point")]
    harmless += [f"{attention}.rotary_emb.cos_cached", f"{prefix}visual.pos_embed.weight"]
    harmless += ["vision_model.head.weight", "language_model.mtp.norm.weight"]
    weights |= dict.fromkeys(harmless, SPARE)
    assert_same(tiny.write_safetensors(f"named-{prefix}", weights), tiny.safetensors)
    weights[f"{attention}.sinks"] = SPARE
    assert_refused(tiny.write_safetensors(f"unknown-{prefix}", weights), "sinks")


def test_an_old_mixtral_file_with_a_tensor_for_each_expert(tmp_path):
    tiny, tensors = TinyModel(tmp_path, "mixtral"), {}
    for name, values in tiny.gguf_tensors.items():
        apart = {name.replace("_exps", f".{i}"): matrix for i, matrix in enumerate(values)}
        tensors |= apart if "_exps" in name else {name: values}
    assert_same(tiny.write_gguf("old.gguf", tensors), tiny.gguf)
