"""AWQ, GPTQ and compressed-tensors' integers, from words whose values are worked out by hand."""

import json

import numpy as np
import pytest
from support.forward import reference_logits
from support.random_tensors import float_entry
from support.refusals import assert_refused
from support.tiny_models import TinyModel, load_model
from support.tiny_safetensors import encoded_entries, write_entries, write_folder

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.slices import Stack
from headrace.checkpoint.values import read_floats

COUNTING = 0x76543210
AWQ, GPTQ = {"quant_method": "awq"}, {"quant_method": "gptq"}


def words(word, *shape):
    return "I32", shape, np.full(shape, word, np.uint32)


def schemes(*pairs):
    weights = [{"type": "int", "num_bits": bits, "group_size": size} for bits, size in pairs]
    return {"config_groups": {f"group_{i}": {"weights": each} for i, each in enumerate(weights)}}


def write_module(folder, entries, recipe):
    (folder / "config.json").write_text(json.dumps({"quantization_config": recipe}))
    named = {f"m.{name}": entry for name, entry in entries.items() if entry}
    write_entries(folder / "model.safetensors", named)
    return folder


def weight_of(folder, entries, recipe):
    checkpoint = open_checkpoint(write_module(folder, entries, recipe))
    assert (list(checkpoint.tensors), checkpoint.unreadable) == (["m.weight"], {})
    return checkpoint.tensors["m.weight"]


def transposed(codes, zero_word, **others):
    """Eight rows of 64 weights, whose two groups have scales of 1 and 2."""
    scales = float_entry([[1] * 8, [2] * 8], QuantType.F16)
    return {"qweight": codes, "scales": scales, "qzeros": words(zero_word, 2, 1)} | others


def packed(**others):
    """The same, as compressed-tensors has them."""
    shape = "I64", (2,), np.int64([8, 64])
    scales = float_entry([[1, 2]] * 8, QuantType.BF16)
    codes = words(COUNTING, 8, 8)
    return {"weight_packed": codes, "weight_scale": scales, "weight_shape": shape} | others


def scaled(steps):
    return (np.broadcast_to(steps, (8, 64)) * np.repeat([1, 2], 32)).tolist()


ALONG_ROWS, BY_ROW = np.arange(64) % 8, np.arange(8)[:, None]


@pytest.mark.parametrize(
    ("recipe", "zero_word", "zeros"),
    [
        (GPTQ, COUNTING, BY_ROW + 1),
        (GPTQ | {"desc_act": True, "static_groups": True}, 0x77777777, 8),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, COUNTING, BY_ROW),
        # GPTQModel subtracts from the whole word, so a zero point of 0 borrows from the next.
        (GPTQ, COUNTING - 0x11111111, BY_ROW),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, 0, 1),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, 0, 0),
    ],
)
def test_gptq(tmp_path, recipe, zero_word, zeros):
    entries = transposed(words(COUNTING, 8, 8), zero_word, g_idx=words(0, 64))
    assert read_floats(weight_of(tmp_path, entries, recipe)).tolist() == scaled(ALONG_ROWS - zeros)


def test_awq(tmp_path):
    weight = weight_of(tmp_path, transposed(words(0x75316420, 64, 1), 0x00000F00), AWQ)
    assert read_floats(weight).tolist() == scaled(BY_ROW - 15 * (BY_ROW == 4))


@pytest.mark.parametrize(("stored", "zeros"), [(None, 8), (words(COUNTING, 1, 2), BY_ROW)])
def test_compressed_tensors(tmp_path, stored, zeros):
    weight = weight_of(tmp_path, packed(weight_zero_point=stored), schemes((4, 32), (8, 32)))
    assert read_floats(weight).tolist() == scaled(ALONG_ROWS - zeros)


def test_the_recipe_may_be_among_the_language_models_settings(tmp_path):
    config = {"text_config": {"quantization_config": schemes((4, 32))}}
    (write_module(tmp_path, packed(), None) / "config.json").write_text(json.dumps(config))
    assert open_checkpoint(tmp_path).tensors["m.weight"].quant_type is QuantType.INT4


def test_a_stacks_matrices_take_their_own_zero_points(tmp_path):
    entries = {
        "weight_packed": words(0, 2, 16, 4),
        "weight_scale": float_entry(np.ones((2, 16, 1))),
        "weight_zero_point": words(np.reshape([1, 2, 3, 4], (2, 2, 1)) * 0x11111111, 2, 2, 1),
    }
    up = Stack(weight_of(tmp_path, entries, schemes((4, None))), range(8, 16))
    assert [np.unique(read_floats(matrix)).tolist() for matrix in up] == [[-2], [-4]]


@pytest.mark.parametrize(
    ("entries", "recipe", "phrase"),
    [
        (transposed(words(0, 8, 8), 0), {}, "no quantization_config says"),
        (transposed(words(0, 8, 8), 0), AWQ, "do not fit awq"),
        (transposed(words(0, 64, 1), 0), GPTQ, "do not fit gptq"),
        (transposed(words(0, 8, 8), 0, qzeros=None), GPTQ, "lacks its scales or its qzeros"),
        (transposed(words(0, 8, 8), 0, qzeros=words(0, 1, 1)), GPTQ, "do not fit"),
        (transposed(words(0, 4, 8), 0), GPTQ, "2 scales for a row of 32"),
        (transposed(words(0, 24, 8), 0), GPTQ, "power of two"),
        (transposed(words(0, 64, 2), 0, qzeros=words(0, 2, 2)), AWQ, "8-bit awq"),
        (
            transposed(words(0, 3, 32), 0, scales=float_entry([[1] * 32]), qzeros=words(0, 1, 3)),
            GPTQ,
            "3-bit gptq",
        ),
        (packed(), {}, "no scheme fits"),
        (packed(), schemes((4, 32), (2, 64)), "several widths"),
        (packed(), schemes((2, 64)), "2-bit"),
        (packed(weight_g_idx=words(0, 64)), schemes((4, 32)), "act-order"),
        (packed(weight_zero_point=words(0, 8, 2)), schemes((4, 32)), "zero points"),
        (packed(weight_scale=words(0, 8, 2)), schemes((4, 32)), "F32, F16 or BF16"),
        (packed(weight_scale=float_entry(1)), schemes((4, 32)), "not by row"),
    ],
)
def test_what_has_no_kernel_says_why(tmp_path, entries, recipe, phrase):
    checkpoint = open_checkpoint(write_module(tmp_path, entries, recipe))
    assert not checkpoint.tensors
    assert phrase in checkpoint.unreadable["m.weight"]


@pytest.mark.parametrize(
    ("recipe", "phrase"),
    [
        (GPTQ | {"desc_act": True, "group_size": 128}, "act-order"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"desc_act": True}}}, "act-order"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (AWQ | {"version": "gemv"}, "gemv"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "mlx"),
        (GPTQ | {"rotation_config": {"block_size": 32}}, "rotated"),
    ],
)
def test_recipes_that_change_the_meaning_are_refused(tmp_path, recipe, phrase):
    assert_refused(write_module(tmp_path, transposed(words(0, 8, 8), 0), recipe), phrase)


def test_only_gptq_may_have_biases_that_the_model_lacks(tmp_path):
    def with_bias(tiny):
        entries = encoded_entries(tiny.weights, tiny.quant_type)
        entries["model.layers.0.mlp.down_proj.bias"] = float_entry([0] * tiny.config["hidden_size"])
        return write_folder(tiny.directory / "biased", tiny.config, entries)

    tiny = TinyModel(tmp_path / "gptq", "llama", QuantType.GPTQ4)
    logits = [reference_logits(load_model(f), [1, 2]) for f in (tiny.safetensors, with_bias(tiny))]
    np.testing.assert_array_equal(*logits)
    assert_refused(with_bias(TinyModel(tmp_path / "awq", "llama", QuantType.AWQ4)), "proj.bias")
