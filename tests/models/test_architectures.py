"""Every architecture, and every way of storing it, against transformers in float32."""

import json

import numpy as np
import pytest
from support.forward import cpu_logits, logit_error, reference_logits
from support.predictor import expected_predictor_logits, reference_predictor_logits
from support.random_tensors import SCALINGS
from support.tiny_gguf import fuse
from support.tiny_models import (
    ARCHITECTURES,
    CONTAINERS,
    MOE_ARCHITECTURES,
    TinyModel,
    load_model,
    quick_model,
    random_tokens,
)
from support.tiny_safetensors import encoded_entries, write_folder

from headrace import LLM
from headrace.checkpoint.quant_types import QuantType
from headrace.errors import ModelError

TOKENS = random_tokens(80)
# The reference's 16-bit KV cache accounts for 1e-4.
TOLERANCE = 5e-4
FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR = {"rope_type": "linear", "factor": 4.0}
BY_LAYER_TYPE = {
    FULL: {"rope_type": "default", "rope_theta": 900.0},
    SLIDING: {**LINEAR, "rope_theta": 70.0},
}


def logits_of(path, **options):
    return reference_logits(load_model(path), TOKENS, **options)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def tiny(request, tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("container", CONTAINERS)
def test_reference_matches_transformers(tiny, container):
    logits = logits_of(tiny.path(container), chunk=48)
    assert logit_error(logits, tiny.expected_logits(TOKENS)) < TOLERANCE


@pytest.mark.parametrize("container", CONTAINERS)
def test_cpu_matches_transformers(tiny, container):
    logits = cpu_logits(load_model(tiny.path(container)), TOKENS, chunk=48)
    is_packed = (tiny.architecture, container) == ("gpt-oss", "safetensors")  # 8-bit activations
    assert logit_error(logits, tiny.expected_logits(TOKENS)) < (40 if is_packed else 10) * TOLERANCE


def test_batches_drafts_and_the_prefix_cache_change_no_token(tiny):
    prompts = [random_tokens(200), TOKENS[:9] * 4]
    with LLM(tiny.gguf, device="cpu", context=1024, threads=1, speculate="lookup") as llm:
        options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
        first = llm.generate_batch(prompts, **options)
        prompts.append([*prompts[0], *first[0].token_ids, *TOKENS[:5]])
        later = llm.generate(prompts[-1], **options)
    assert later.stats.cached_tokens >= 192
    for prompt, reply in zip(prompts, [*first, later], strict=True):
        expected = tiny.expected_logits([*prompt, *reply.token_ids])[len(prompt) - 1 : -1]
        assert list(reply.token_ids) == expected.argmax(axis=1).tolist()


def test_wide_quantised_experts_at_every_cache_size(tmp_path):
    """Other engines have given garbage for offloaded experts of this width."""
    model = load_model(quick_model(tmp_path, "qwen3moe", QuantType.Q4_K, moe_intermediate_size=768))
    tokens = TOKENS[:24]
    resident = cpu_logits(model, tokens)
    assert logit_error(resident, reference_logits(model, tokens)) < 0.03
    for slots in "half", "least":
        np.testing.assert_array_equal(cpu_logits(model, tokens, slots=slots), resident)


@pytest.mark.parametrize(("quant_type", "scaling"), [(e, s) for e in SCALINGS for s in SCALINGS[e]])
def test_cpu_streams_scaled_experts(quant_type, scaling, tmp_path):
    model = load_model(
        quick_model(tmp_path, "qwen35moe", quant_type, scaling=scaling, num_hidden_layers=2)
    )
    tokens = TOKENS[:24]
    assert model.layers[0].moes[0].experts.gate[0].quant_type is quant_type
    logits = cpu_logits(model, tokens, slots="least")
    assert logit_error(logits, reference_logits(model, tokens)) < 0.03


def test_folder_saved_by_transformers(tiny, tmp_path):
    if tiny.architecture == "gpt-oss":
        pytest.skip("transformers saves its experts transposed, which is refused")
    tiny.transformers.save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert load_model(tmp_path).notes == load_model(tiny.gguf).notes == ()  # every key is known
    assert logit_error(logits_of(tmp_path), tiny.expected_logits(TOKENS)) < TOLERANCE


def test_fused_gguf_tensors(tiny):
    fused = tiny.write_gguf("fused.gguf", fuse(tiny.gguf_tensors))
    np.testing.assert_array_equal(logits_of(fused), logits_of(tiny.gguf))


@pytest.mark.parametrize("architecture", sorted({*MOE_ARCHITECTURES} - {"gemma4", "gpt-oss"}))
def test_stacked_and_separate_experts_agree(architecture, tmp_path):
    tiny = TinyModel(tmp_path, architecture, QuantType.BF16)
    stacked = tiny.write_safetensors("stacked")
    separate = tiny.write_safetensors("separate", tiny.separate_weights)
    np.testing.assert_array_equal(logits_of(stacked), logits_of(separate))


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"rope_scaling": None, "num_key_value_heads": 4, "head_dim": 64}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        # As in transformers, rope_scaling takes the place of rope_parameters.
        ("qwen3", {"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 700.0}}),
        ("mixtral", {"sliding_window": 24}),
        ("gemma3", {"query_pre_attn_scalar": 20, "layer_types": [FULL, SLIDING, SLIDING]}),
        ("gemma3", {"rope_scaling": None, "rope_parameters": BY_LAYER_TYPE}),
        ("qwen3moe", {"norm_topk_prob": False}),
        ("qwen35", {"linear_value_head_dim": 64, "linear_conv_kernel_dim": 3}),
    ],
)
def test_less_common_settings(architecture, overrides, tmp_path):
    tiny = TinyModel(tmp_path, architecture, **overrides)
    model, expected = load_model(tiny.safetensors), tiny.expected_logits(TOKENS)
    assert logit_error(reference_logits(model, TOKENS), expected) < TOLERANCE
    assert logit_error(cpu_logits(model, TOKENS), expected) < 10 * TOLERANCE


def test_multimodal_checkpoint_runs_as_its_language_model(tmp_path):
    tiny = TinyModel(tmp_path, "qwen35moe")
    weights = {n.replace("model.", "model.language_model."): w for n, w in tiny.weights.items()}
    entries = encoded_entries(weights)
    entries["model.visual.pos_embed.weight"] = "I64", (2,), np.zeros(2, np.int64)
    entries["mtp.fc.weight"] = "F8_E5M2", (2, 2), np.zeros(4, np.uint8)
    config = {"model_type": "qwen3_5_moe", "text_config": tiny.config, "vision_config": {}}
    folder = write_folder(tmp_path / "multimodal", config, entries)
    assert load_model(folder).mtp is None
    np.testing.assert_array_equal(logits_of(folder), logits_of(tiny.safetensors))


def test_head_is_tied_only_when_the_config_says_so(tmp_path):
    folder = TinyModel(tmp_path, "qwen3").safetensors
    model = load_model(folder)
    assert model.logits.op.weight is model.layers[0].lookups[0].op.table
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    with pytest.raises(ModelError, match=r"lacks the tensor .*lm_head\.weight"):
        load_model(folder)


@pytest.mark.parametrize("architecture", ["qwen35moe", "qwen35"])
def test_predictor_matches_transformers_layers(architecture, tmp_path):
    tiny = TinyModel(tmp_path, architecture, mtp_num_hidden_layers=1)
    expected = expected_predictor_logits(tiny, TOKENS)
    for container in CONTAINERS:
        model = load_model(tiny.path(container))
        assert len(model.layers) == tiny.config["num_hidden_layers"]
        assert logit_error(reference_predictor_logits(model, TOKENS), expected) < TOLERANCE
