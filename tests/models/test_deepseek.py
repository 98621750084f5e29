"""The members of DeepSeek's family, the ways their files differ, and their MTP block."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.families.deepseek import GLM, V2_LITE, YARN, expected_mtp_logits
from support.forward import cpu_logits, logit_error, reference_logits, token_errors
from support.predictor import reference_predictor_logits
from support.tiny_models import CONTAINERS, TinyModel, load_model, random_tokens

from headrace import LLM
from headrace.checkpoint.quant_types import QuantType
from headrace.errors import ModelError
from headrace.layers.latent import LatentAttention
from headrace.platform.gpus import find_gpu

TOKENS = random_tokens(80)
TOLERANCE = 5e-4


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("v3"), "deepseek2")


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("glm"), "deepseek2", **GLM)


def logits_of(path):
    return reference_logits(load_model(path), TOKENS)


def with_keys(changes):
    """An edit of a GGUF file's settings. None takes one away."""

    def edit(writer):
        for key, value in changes.items():
            writer.kv_data[0].pop(f"deepseek2.{key}", None)
            if value is not None:
                writer.add_uint32(f"deepseek2.{key}", value)

    return edit


@pytest.mark.parametrize(
    ("overrides", "containers"),
    [
        (GLM, CONTAINERS),  # its GGUF does not name the router's function
        (V2_LITE, CONTAINERS),
        ({"rope_interleave": False, "rope_scaling": YARN | {"mscale": 0.5}}, ["safetensors"]),
        ({"attention_bias": True, "norm_topk_prob": False}, CONTAINERS),
    ],
)
def test_matches_transformers(tmp_path, overrides, containers):
    tiny = TinyModel(tmp_path, "deepseek2", **overrides)
    expected = tiny.expected_logits(TOKENS)
    for container in containers:
        model = load_model(tiny.path(container))
        assert model.notes == ()
        assert logit_error(reference_logits(model, TOKENS), expected) < TOLERANCE
        assert logit_error(cpu_logits(model, TOKENS, chunk=48), expected) < 10 * TOLERANCE


FAULTS = {
    "scale's width": lambda op: {"score_scale": op.score_scale * (96 / op.cache.width) ** 0.5},
    "scale without YaRN": lambda op: {"score_scale": 96**-0.5},
    "epsilon": lambda op: {"norm": replace(op.norm, epsilon=1e-5)},
    "pairs": lambda op: {"rope": replace(op.rope, interleaved=False)},
    "router bias": lambda op: {"router": replace(op.router, choice_bias=None)},
    "router groups": lambda op: {"router": replace(op.router, groups=1, chosen_groups=1)},
    "router scale": lambda op: {"router": replace(op.router, scale=1.0)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_piece_of_the_maths_shows(v3, fault):
    model = load_model(v3.gguf)
    stage = model.stages()[0]
    attentions = [op for op in stage.ops if isinstance(op, LatentAttention)]
    for op in stage.moes if "router" in fault else attentions:
        op.__dict__.update(FAULTS[fault](op))
    errors = token_errors(reference_logits(model, TOKENS), v3.expected_logits(TOKENS))
    assert np.quantile(errors, 0.75) > 40 * TOLERANCE


def test_a_gguf_file_with_the_keys_and_values_matrices_joined(v3):
    tensors = {name: values for name, values in v3.gguf_tensors.items() if "_k_b" not in name}
    for layer in range(2):
        del tensors[f"blk.{layer}.attn_v_b.weight"]
        joined = v3.weights[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = joined
    sizes = {"key_length": 96, "value_length": 32, "key_length_mla": None, "value_length_mla": None}
    edit = with_keys({f"attention.{name}": size for name, size in sizes.items()})
    path = v3.write_gguf("joined.gguf", tensors, edit=edit)
    assert logit_error(logits_of(path), v3.expected_logits(TOKENS)) < TOLERANCE


def test_v3_has_its_groups_where_its_gguf_file_leaves_them_out(tmp_path):
    sizes = {"hidden_size": 8, "vocab_size": 129280, "n_routed_experts": 256}
    tiny = TinyModel(tmp_path, "deepseek2", n_group=None, topk_group=None, **sizes)
    router = load_model(tiny.gguf).layers[1].moes[0].router
    assert (router.groups, router.chosen_groups) == (8, 4)


def test_v2_is_refused_where_its_gguf_file_leaves_its_groups_out(tmp_path):
    sizes = {"hidden_size": 8, "vocab_size": 102400, "n_routed_experts": 160}
    tiny = TinyModel(
        tmp_path, "deepseek2", **V2_LITE | sizes | {"n_group": None, "topk_group": None}
    )
    with pytest.raises(ModelError, match="expert_group_count"):
        load_model(tiny.gguf)


def test_kimi_k2_is_v3(v3):
    folder = v3.write_safetensors("kimi")
    (folder / "config.json").write_text(json.dumps(v3.config | {"model_type": "kimi_k2"}))
    np.testing.assert_array_equal(logits_of(folder), logits_of(v3.write_safetensors("v3")))


@pytest.mark.parametrize(
    ("container", "quant_type", "scaling"),
    [("gguf", QuantType.Q5_0, None), ("safetensors", QuantType.FP8, "block")],
)
def test_quantised_files(tmp_path, container, quant_type, scaling):
    model = load_model(
        TinyModel(tmp_path, "deepseek2", quant_type, scaling=scaling).path(container)
    )
    (op,) = [value.op for value in model.layers[0].values if value.op.caches]
    assert op.absorb.weight.quant_type is op.expand.weight.quant_type is quant_type
    assert logit_error(cpu_logits(model, TOKENS), reference_logits(model, TOKENS)) < 0.03


@pytest.mark.parametrize(
    ("overrides", "container", "named"),
    [
        (V2_LITE | {"topk_method": "group_limited_greedy"}, "safetensors", "topk_method"),
        (V2_LITE | {"n_group": 4}, "gguf", "expert_group_count"),
        (V2_LITE | {"norm_topk_prob": True}, "safetensors", "norm_topk_prob"),
        ({"scoring_func": "softmax"}, "safetensors", "scoring_func"),
        ({"partial_rotary_factor": 0.5}, "safetensors", "partial_rotary_factor"),
        ({"n_group": 5}, "safetensors", "n_group"),
        ({"topk_group": 5}, "gguf", "expert_group_used_count"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, overrides, container, named):
    with pytest.raises(ModelError, match=named):
        load_model(TinyModel(tmp_path, "deepseek2", **overrides).path(container))


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_mtp_block_matches_transformers_layers(glm, container):
    guesses = reference_predictor_logits(load_model(glm.path(container)), TOKENS)
    assert logit_error(guesses, expected_mtp_logits(glm, TOKENS)) < TOLERANCE


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_drafts_with_the_mtp_block(glm, device):
    if device == "cuda" and (not (gpu := find_gpu()) or gpu.problem):
        pytest.skip("no usable GPU")
    prompts = [random_tokens(70), random_tokens(20, 1)]
    with LLM(glm.gguf, device=device, threads=1, context=256, speculate="mtp") as llm:
        replies = llm.generate_batch(prompts, max_tokens=12, ignore_eos=True, temperature=0)
    assert sum(reply.stats.drafted_tokens for reply in replies) > 0
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = glm.expected_logits(prompt + list(reply.token_ids))[len(prompt) - 1 : -1]
        chosen = expected[np.arange(12), reply.token_ids]
        np.testing.assert_allclose(chosen, expected.max(axis=1), atol=0.03)
