"""GGUF keeps the global scale of an FP8 or NVFP4 weight in a tensor beside it."""

import gguf
import numpy as np
import pytest
from support.random_tensors import random_bytes

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.slices import Stack, row_range
from headrace.checkpoint.values import decode, read_floats, read_rows
from headrace.errors import ModelError


def open_pair(folder, quant_type, shape, scale):
    """The file's tensors, and the weight's values without its scale."""
    rng = np.random.default_rng(0)
    if quant_type is QuantType.FP8:
        data = rng.integers(0, 0x7F, shape, np.uint8)
    else:
        data = random_bytes(shape, quant_type, 1, rng)
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_tensor("m.weight", data.view(np.int8), shape, quant_type.code)
    writer.add_tensor("m.scale", np.float32(scale))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return open_checkpoint(folder / "model.gguf").tensors, decode(data, quant_type).reshape(shape)


@pytest.mark.parametrize("quant_type", [QuantType.FP8, QuantType.GGML_NVFP4])
def test_a_table_is_scaled(tmp_path, quant_type):
    tensors, codes = open_pair(tmp_path, quant_type, (5, 64), [0.25])
    assert list(tensors) == ["m.weight"]
    np.testing.assert_array_equal(read_rows(tensors["m.weight"], [4, 1]), codes[[4, 1]] / 4)


@pytest.mark.parametrize("scale", [[2], [2, 3, 5]])
def test_each_matrix_of_a_stack_has_its_scale(tmp_path, scale):
    tensors, codes = open_pair(tmp_path, QuantType.GGML_NVFP4, (3, 4, 64), scale)
    stack, expected = tensors["m.weight"], codes * np.reshape(scale, (-1, 1, 1))
    np.testing.assert_array_equal(read_floats(stack), expected)
    np.testing.assert_array_equal([*map(read_floats, Stack(stack, range(2, 4)))], expected[:, 2:])


def test_rows_of_two_matrices_have_no_one_scale(tmp_path):
    tensors, _ = open_pair(tmp_path, QuantType.FP8, (2, 4, 64), [2, 3])
    with pytest.raises(ModelError, match="a global scale each"):
        row_range(tensors["m.weight"], 3, 2)


@pytest.mark.parametrize(
    ("quant_type", "scale"), [(QuantType.Q8_0, [2, 3, 5]), (QuantType.GGML_NVFP4, [2] * 64)]
)
def test_any_other_scale_is_left_to_the_model(tmp_path, quant_type, scale):
    tensors, codes = open_pair(tmp_path, quant_type, (3, 4, 64), scale)
    assert read_floats(tensors["m.scale"]).tolist() == scale
    np.testing.assert_array_equal(read_floats(tensors["m.weight"]), codes)
