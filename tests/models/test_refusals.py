"""What would change the results and is not implemented is refused, never ignored."""

import numpy as np
import pytest
from support.forward import reference_logits
from support.random_tensors import float_entry
from support.refusals import assert_refused
from support.tiny_gguf import write_gguf
from support.tiny_models import TinyModel, load_model
from support.tiny_safetensors import encoded_entries, separate_experts, write_folder

from headrace.errors import RequestError
from headrace.planner import EngineArgs, make_plan, probe_machine


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("tiny"), "qwen35moe", num_hidden_layers=2)


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ({"model_type": "mamba"}, ["'mamba'", "not supported", "qwen3_5_moe"]),
        ({"model_type": None}, ["names no architecture"]),
        ({"model_type": "a\nb" * 500}, ["not supported"]),
        ({"rope_scaling": {"rope_type": "longrope"}}, ["rope_type", "'longrope'"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, ["'dynamic'"]),
        ({"rope_scaling": [1]}, ["rope_scaling"]),
        ({"num_attention_heads": ["\u00b2"] * 2}, ["num_attention_heads", "whole number"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "'gelu'"]),
        ({"use_sliding_window": True}, ["use_sliding_window"]),
        ({"hidden_size": 256}, ["embed_tokens", "[320, 128]", "[any, 256]"]),
        ({"hidden_size": None}, ["hidden_size", "null"]),
        ({"num_hidden_layers": 2**30}, ["lacks the tensor model.layers.2"]),
        ({"num_hidden_layers": 1}, ["model.layers.1."]),
        ({"head_dim": 2**30}, ["q_proj"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads"]),
        ({"num_experts_per_tok": 9}, ["at most the 8 experts"]),
        ({"num_experts_per_tok": 0}, ["num_experts_per_tok"]),
        ({"linear_num_key_heads": 4}, ["a multiple of the key heads"]),
        ({"partial_rotary_factor": 2}, ["partial_rotary_factor"]),
        ({"rope_theta": None}, ["rope_theta", "null"]),
        ({"rope_parameters": {"rope_theta": None}}, ["rope_theta", "null"]),
        ({"rope_parameters": {"sliding_attention": {}}}, ["rope_parameters", "full_attention"]),
        ({"final_logit_softcapping": 30.0}, ["final_logit_softcapping"]),
        ({"output_gate_type": "sigmoid"}, ["output_gate_type"]),
        ({"attention_bias": True}, ["lacks", "q_proj.bias"]),
        ({"rms_norm_eps": float("nan")}, ["rms_norm_eps"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["hqq", "GGUF"]),
        ({"quantization_config": {"weight_block_size": [16, 16]}}, ["[16, 16]"]),
    ],
)
def test_config(tiny, tmp_path, change, phrases):
    folder = write_folder(tmp_path, tiny.config | change, encoded_entries(tiny.weights))
    assert_refused(folder, *phrases)


@pytest.mark.parametrize(
    ("edit", "phrase"),
    [
        (lambda writer: writer.add_string("qwen35moe.rope.scaling.type", "longrope"), "longrope"),
        (lambda writer: writer.add_sliding_window(512), "sliding_window"),
        (lambda writer: writer.add_expert_weights_scale(2.5), "expert_weights_scale"),
        (lambda writer: writer.add_uint32("prism.hadamard.version", 1), "hadamard"),
        (lambda writer: writer.add_nextn_predict_layers(2), "block_count"),
        (lambda writer: writer.add_tensor("blk.1.attn_q.bias", np.float32([1])), "attn_q.bias"),
    ],
)
def test_gguf_keys_and_tensors(tiny, edit, phrase):
    assert_refused(tiny.write_gguf("edited.gguf", edit=edit), phrase)


@pytest.mark.parametrize(("name", "phrase"), [("mamba", "qwen35moe"), ("clip", "vision projector")])
def test_unknown_gguf_architecture(tiny, tmp_path, name, phrase):
    assert_refused(
        write_gguf(tmp_path / "model.gguf", name, tiny.config, tiny.gguf_tensors), phrase
    )


@pytest.mark.parametrize(("code", "phrase"), [(35, "TQ2_0 (35)"), (999, "999")])
def test_missing_kernel_names_tensor_and_type(tiny, code, phrase):
    tensors = tiny.gguf_tensors
    shape = tensors.pop("blk.0.ffn_up_exps.weight").shape

    def add(writer):
        writer.add_tensor("blk.0.ffn_up_exps.weight", np.zeros(64, np.int8), shape, code)

    assert_refused(tiny.write_gguf("ternary.gguf", tensors, edit=add), "blk.0.ffn_up_exps", phrase)


def test_an_unknown_setting_is_named_in_a_note(tiny, tmp_path):
    folder = write_folder(tmp_path, tiny.config | {"made_up": 3}, encoded_entries(tiny.weights))
    (note,) = load_model(folder).notes
    assert "'made_up'" in note


def test_rotary_settings_by_layer_type_are_read(tiny, tmp_path):
    config = tiny.config | {
        "rope_theta": 7,
        "rope_parameters": {"full_attention": {"rope_theta": 5e4}},
    }
    folder = write_folder(tmp_path, config, encoded_entries(tiny.weights))
    found, usual = (reference_logits(load_model(f), [1, 2, 3]) for f in (folder, tiny.safetensors))
    assert np.array_equal(found, usual)


def test_a_malformed_mtp_block_is_an_error_only_when_it_is_asked_for(tmp_path):
    tiny = TinyModel(tmp_path, "qwen35", num_hidden_layers=2, mtp_num_hidden_layers=1)
    weights = tiny.weights | {"mtp.norm.weight": np.ones(7, np.float32)}
    model, engine_args = load_model(tiny.write_safetensors("odd", weights)), EngineArgs("cpu")
    assert not make_plan(model, probe_machine(engine_args), engine_args).drafts_with_mtp
    with pytest.raises(RequestError, match=r"mtp\.norm\.weight.*\[7\]"):
        make_plan(model, probe_machine(engine_args), EngineArgs("cpu", speculate="mtp"))


def test_bias_in_safetensors(tiny):
    weights = tiny.weights | {"model.layers.1.self_attn.q_proj.bias": np.zeros(512, np.float32)}
    assert_refused(tiny.write_safetensors("biased", weights), "q_proj.bias")


def test_experts_of_one_layer_must_be_alike(tiny, tmp_path):
    entries = encoded_entries(separate_experts(tiny.weights))
    name = "model.layers.0.mlp.experts.5.down_proj.weight"
    entries[name] = float_entry(np.zeros((128, 32)))
    assert_refused(write_folder(tmp_path / "narrow", tiny.config, entries), name)
    del entries[name]
    assert_refused(write_folder(tmp_path / "missing", tiny.config, entries), "lacks", name)
