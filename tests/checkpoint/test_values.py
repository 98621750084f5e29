import gguf
import numpy as np
import pytest
from support.random_tensors import GGUF_ENCODINGS, SCALINGS, TensorFile

from headrace.checkpoint import codebooks
from headrace.checkpoint.quant_types import TRANSPOSED_TYPES, QuantType
from headrace.checkpoint.slices import row_range
from headrace.checkpoint.values import decode, read_bytes, read_floats, read_rows
from headrace.errors import ModelError


@pytest.fixture
def file(tmp_path):
    return TensorFile(tmp_path / "tensors.bin", gap=3)


NOT_IN_THE_PACKAGE = QuantType.IQ1_XXXS, QuantType.Q2_0


@pytest.mark.parametrize("quant_type", [e for e in GGUF_ENCODINGS if e not in NOT_IN_THE_PACKAGE])
def test_encodings_agree_with_the_gguf_package(file, quant_type):
    kind = gguf.GGMLQuantizationType(quant_type.code)
    assert kind.name == quant_type.name.removeprefix("GGML_")
    assert gguf.GGML_QUANT_SIZES[kind] == (quant_type.block_weights, quant_type.block_bytes)
    tensor = file.matrix(40, 512, quant_type, std=1)
    expected = gguf.dequantize(read_bytes(tensor.data).reshape(40, -1), kind)
    assert 0.8 < expected.std() < 1.25
    np.testing.assert_array_equal(read_floats(tensor), expected)
    np.testing.assert_array_equal(read_rows(tensor, [39, 0, 39]), expected[[39, 0, 39]])


def test_iq1_xxxs_codebook_has_the_published_digest():
    """vllm.cpp pins this FNV-1a digest of the table."""
    digest = 0xCBF29CE484222325
    for byte in codebooks.grid(QuantType.IQ1_XXXS).tobytes():
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    assert digest == 0x24421301FF77509C


def test_iq1_xxxs_weight_by_weight(file):
    tensor = file.matrix(1, 256, QuantType.IQ1_XXXS)
    block, grid = read_bytes(tensor.data), codebooks.grid(QuantType.IQ1_XXXS)
    scale = float(block[:2].view(np.float16)[0])
    for index, weight in enumerate(read_floats(tensor)[0]):
        nibble = int(block[34 + index // 64]) >> 4 * (index // 32 % 2) & 15
        level = grid[block[2 + index // 8], index % 8] + (-0.125 if nibble >= 8 else 0.125)
        assert weight == pytest.approx(scale * (2 * (nibble % 8) + 1) * level)


def test_q2_0_weight_by_weight():
    """As dequantize_row_q2_0 in llama.cpp's ggml-quants.c has it."""
    block = np.uint8([*np.float16([0.5]).view(np.uint8), 0b11100100, *[0x55] * 14, 0b00000111])
    assert decode(block, QuantType.Q2_0).tolist() == [-0.5, 0, 0.5, 1, *[0] * 56, 1, 0, -0.5, -0.5]


def test_small_tables():
    import torch

    every_byte = np.arange(256, dtype=np.uint8)
    fp8 = torch.from_numpy(every_byte).view(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(decode(every_byte, QuantType.FP8), fp8)
    assert decode(np.uint8([0xF1, 0x5A]), QuantType.NVFP4).tolist() == [0.5, -6, -1, 3]


@pytest.mark.parametrize(("quant_type", "scaling"), [(e, s) for e in SCALINGS for s in SCALINGS[e]])
def test_row_ranges_take_their_scales_along(file, quant_type, scaling):
    tensor = file.matrix(304, 160, quant_type, scaling=scaling)
    if quant_type in TRANSPOSED_TYPES:
        with pytest.raises(ModelError, match="interleaved"):
            row_range(tensor, 128, 173)
    else:
        part = read_floats(row_range(tensor, 128, 173))
        np.testing.assert_array_equal(part, read_floats(tensor)[128:301])


def test_bad_row_ranges(file):
    tensor = file.matrix(256, 128, QuantType.FP8, scaling="block")
    with pytest.raises(ModelError, match="share blocks"):
        row_range(tensor, 64, 64)
    with pytest.raises(ModelError, match="share words"):
        row_range(file.matrix(16, 32, QuantType.INT4, scaling="g32-zeros"), 4, 8)
    with pytest.raises(IndexError):
        row_range(tensor, 128, 129)


def test_file_that_shrinks_or_goes(file):
    tensor = file.matrix(4, 32)
    file.path.write_bytes(bytes(100))
    with pytest.raises(ModelError, match="truncated: it has 100 bytes"):
        read_floats(tensor)
    file.path.unlink()
    with pytest.raises(ModelError, match="Cannot read"):
        read_floats(tensor)
