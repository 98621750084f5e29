"""FP8 and FP4 modules, from bytes whose values are worked out by hand."""

import json

import numpy as np
import pytest
from support.random_tensors import float_entry
from support.tiny_safetensors import write_entries

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.slices import Stack
from headrace.checkpoint.values import read_floats
from headrace.errors import ModelError

FP8_TWO, FP8_THREE = 0x40, 0x44


def filled(dtype, byte, *shape):
    return dtype, shape, np.full(shape, byte, np.uint8)


def open_module(folder, entries, **recipe):
    (folder / "config.json").write_text(json.dumps({"quantization_config": recipe}))
    write_entries(folder / "model.safetensors", {f"m.{name}": e for name, e in entries.items()})
    return open_checkpoint(folder)


def nvfp4(codes_name, **others):
    """Two rows of 0.5, -6, 0.5, -6, ..., with scales of 2 and 3 for each row's two groups."""
    scales = "F8_E4M3", (2, 2), np.uint8([FP8_TWO, FP8_THREE] * 2)
    return {codes_name: filled("U8", 0xF1, 2, 16), "weight_scale": scales, **others}


@pytest.mark.parametrize(
    "entries",
    [
        nvfp4("weight", weight_scale_2=float_entry(0.25), input_scale=float_entry(9)),
        nvfp4(
            "weight_packed",
            weight_global_scale=float_entry([4]),
            input_global_scale=float_entry([9]),
        ),
    ],
    ids=["modelopt", "compressed-tensors"],
)
def test_nvfp4(tmp_path, entries):
    checkpoint = open_module(tmp_path, entries)
    assert (list(checkpoint.tensors), checkpoint.unreadable) == (["m.weight"], {})
    row = [0.25, -3] * 8 + [0.375, -4.5] * 8
    assert read_floats(checkpoint.tensors["m.weight"]).tolist() == [row, row]


@pytest.mark.parametrize(
    ("name", "scale", "corners"),
    [
        ("weight_scale", 5, [[10, 10], [10, 10]]),
        ("weight_scale", np.arange(130.0), [[0, 0], [258, 258]]),
        ("weight_scale", np.arange(130.0)[:, None], [[0, 0], [258, 258]]),
        ("weight_scale_inv", [[1, 2], [3, 4]], [[2, 4], [6, 8]]),
        ("weight_scale", np.reshape([1.0, 2, 3, 4], (2, 1, 2, 1)), [[2, 4], [6, 8]]),
    ],
)
def test_fp8(tmp_path, name, scale, corners):
    entries = {"weight": filled("F8_E4M3", FP8_TWO, 130, 160), name: float_entry(scale)}
    values = read_floats(open_module(tmp_path, entries).tensors["m.weight"])
    assert values[np.ix_([0, -1], [127, 128])].tolist() == corners


@pytest.mark.parametrize(
    ("scale", "block", "corners"),
    [
        (("U8", (64, 2), np.uint8([127, 129] * 64)), None, [[2, 8], [2, 8]]),
        (("F8_E8M0", (2, 2), np.uint8([126, 127, 128, 129])), [32, 32], [[1, 2], [4, 8]]),
        (("F8_E8M0", (1, 1), np.uint8([130])), [128, 128], [[16, 16], [16, 16]]),
        (float_entry([[1, 3]] * 64), [1, 32], [[2, 6], [2, 6]]),
    ],
)
def test_fp8_with_small_tiles_or_powers_of_two(tmp_path, scale, block, corners):
    entries = {"weight": filled("F8_E4M3", FP8_TWO, 64, 64), "weight_scale_inv": scale}
    tensor = open_module(tmp_path, entries, weight_block_size=block).tensors["m.weight"]
    assert read_floats(tensor)[np.ix_([31, 32], [31, 32])].tolist() == corners


def test_mxfp4_stacks_are_what_transformers_makes_of_them(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (3, 10, 2, 16), np.uint8)
    scales = rng.integers(115, 130, (3, 10, 2), np.uint8)
    entries = {"up_blocks": ("U8", blocks.shape, blocks), "up_scales": ("U8", scales.shape, scales)}
    (tensor,) = open_module(tmp_path, entries, quant_method="mxfp4").tensors.values()
    expected = convert_moe_packed_tensors(*map(torch.from_numpy, (blocks, scales)))
    assert tensor.name == "m.up"
    np.testing.assert_array_equal([*map(read_floats, Stack(tensor))], expected.float().mT)


def test_stacked_fp8_experts(tmp_path):
    entries = {
        "gate_up_proj": filled("F8_E4M3", FP8_TWO, 3, 256, 128),
        "gate_up_proj_scale_inv": float_entry(np.arange(6.0).reshape(3, 2, 1)),
    }
    up = Stack(open_module(tmp_path, entries).tensors["m.gate_up_proj"], range(128, 256))
    assert [np.unique(read_floats(matrix)).tolist() for matrix in up] == [[2], [6], [10]]


@pytest.mark.parametrize(
    ("entries", "phrase"),
    [
        ({"weight": filled("F8_E4M3", 0, 2, 32)}, "no scale"),
        ({"weight": filled("F8_E5M2", 0, 2, 32), "weight_scale": float_entry(1)}, "F8_E5M2"),
        ({"weight": float_entry([[1, 2]]), "weight_scale": float_entry(1)}, "weight_scale"),
        (
            {"weight": filled("F8_E4M3", 0, 2, 64), "weight_scale": float_entry(np.ones((2, 4)))},
            "[2, 4]",
        ),
        ({"weight": filled("F8_E4M3", 0, 2, 32), "weight_scale": filled("I8", 0, 2, 1)}, "I8"),
        ({"weight": filled("U8", 0, 2, 32), "weight_scale": filled("U8", 0, 2, 1)}, "per 32"),
        ({"weight_blocks": filled("U8", 0, 2, 1, 16)}, "_scales"),
        ({"weight_blocks": filled("U8", 0, 2, 2, 8), "weight_scales": filled("U8", 0, 2, 1)}, "16"),
        (nvfp4("weight"), "weight_scale"),
        (nvfp4("weight", weight_scale_2=float_entry([1, 2])), "not one number"),
        (
            nvfp4("weight", weight_scale_2=float_entry(1), weight_scale=filled("F8_E4M3", 0, 2, 1)),
            "per 16",
        ),
    ],
)
def test_other_formats_are_unreadable(tmp_path, entries, phrase):
    checkpoint = open_module(tmp_path, entries)
    assert not checkpoint.tensors
    assert phrase in checkpoint.unreadable["m.weight"]


def test_global_scale_of_zero(tmp_path):
    checkpoint = open_module(tmp_path, nvfp4("weight_packed", weight_global_scale=float_entry([0])))
    with pytest.raises(ModelError, match="global scale"):
        read_floats(checkpoint.tensors["m.weight"])


def test_a_parameter_may_be_named_like_a_scale(tmp_path):
    entries = {"router": float_entry([1]), "router_scale": float_entry([2])}
    checkpoint = open_module(tmp_path, entries | {"per_expert_scale": float_entry([3, 4])})
    values = {name: read_floats(tensor).tolist() for name, tensor in checkpoint.tensors.items()}
    assert values == {"m.router": [1], "m.router_scale": [2], "m.per_expert_scale": [3, 4]}


def test_the_quantisation_of_activations_is_passed_over(tmp_path):
    names = "q_scale kv_scale prob_scale k_zero_point v_zero_point v_proj.output_scale"
    checkpoint = open_module(tmp_path, dict.fromkeys(names.split(), float_entry(1)))
    assert not checkpoint.tensors and not checkpoint.unreadable
