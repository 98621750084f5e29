"""Every encoding in every variant, against the NumPy decoders."""

from dataclasses import replace

import numpy as np
import pytest
from support.cpu import cpu_backend, forward, place
from support.random_tensors import GGUF_ENCODINGS, SCALINGS, odd_shape

from headrace.backends.cpu import VARIANT_SETTING, kernel_variant
from headrace.checkpoint.quant_types import TRANSPOSED_TYPES, QuantType
from headrace.checkpoint.values import read_bytes, read_floats
from headrace.errors import DeviceError, InferenceError, ModelError
from headrace.layers.ops import Embedding, Linear

CASES = {quant_type.name: (quant_type, {}) for quant_type in GGUF_ENCODINGS} | {
    f"{quant_type.name}-{scaling}": (quant_type, {"scaling": scaling})
    for quant_type, scalings in SCALINGS.items()
    for scaling in scalings
}
CASES |= {
    f"{quant_type.name}-{scale_type.name}-scales": (
        quant_type,
        {"scaling": SCALINGS[quant_type][-1], "scale_type": scale_type},
    )
    for quant_type in (QuantType.FP8, QuantType.INT4, QuantType.AWQ4)
    for scale_type in (QuantType.F32, QuantType.F16)
}
CASES["GPTQ4-row"] = QuantType.GPTQ4, {"scaling": "row"}


@pytest.fixture(params=CASES)
def matrix(request, tensors):
    """Its sides are multiples of no tile, and it is wider than any panel."""
    quant_type, options = CASES[request.param]
    scaling, rows = options.get("scaling"), 133 if quant_type is QuantType.FP8 else 37
    rows, columns = odd_shape(quant_type, scaling, rows, 9)
    if quant_type.block_weights < 32 and scaling != "mx":
        columns = 2304 + 3 * quant_type.block_weights
    return tensors.matrix(rows, columns, quant_type, **options)


def exact_inputs(rows, columns):
    """Inputs that rounding to 8 bits does not change, with a different scale in each run of 32."""
    rng = np.random.default_rng(rows)
    runs = rng.integers(-127, 128, (rows, -(-columns // 32), 32))
    runs[:, :, 0] = 127
    scaled = runs * rng.uniform(0.002, 0.02, (rows, runs.shape[1], 1))
    return np.ascontiguousarray(scaled.reshape(rows, -1)[:, :columns], np.float32)


def product(tensor, threads=2):
    return cpu_backend(place(Linear(tensor), tensor.shape[1], rows=141), threads)


def assert_product(tensor, inputs, tolerance):
    expected = inputs.astype(np.float64) @ read_floats(tensor).T
    with product(tensor) as backend:
        for rows in {1, 2, 3, 4, len(inputs)}:
            error = np.abs(forward(backend, inputs[:rows]) - expected[:rows]).max()
            assert error < tolerance * np.abs(expected).max(), f"{rows} rows"


def test_products_are_exact_on_inputs_that_need_no_rounding(variant, matrix):
    assert_product(matrix, exact_inputs(23, matrix.shape[1]), 1e-5)


def test_a_prompt_meets_a_large_bf16_matrix_with_at_least_bf16_precision(variant, tensors):
    matrix = tensors.matrix(521, 544, QuantType.BF16)
    inputs = np.random.default_rng(0).standard_normal((141, 544), np.float32)
    assert_product(matrix, inputs, 2**-8)
    assert_product(matrix, (inputs.view(np.uint32) & 0xFFFF0000).view(np.float32), 1e-5)


@pytest.mark.parametrize("quant_type", [QuantType.Q4_0, QuantType.IQ2_S, QuantType.BF16])
@pytest.mark.parametrize("outputs", [1, 2, 5])
def test_matrices_of_fewer_rows_than_a_thread_reads_at_once(variant, tensors, quant_type, outputs):
    assert_product(tensors.matrix(outputs, 512, quant_type), exact_inputs(6, 512), 1e-5)


@pytest.mark.parametrize("quant_type", TRANSPOSED_TYPES)
def test_transposed_matrices_of_several_tiles(variant, tensors, quant_type):
    assert_product(tensors.matrix(1064, 384, quant_type), exact_inputs(5, 384), 1e-5)


def test_embedding_rows_are_the_stored_values(variant, matrix):
    ids = [matrix.shape[0] - 1, 0, 5, 5]
    with cpu_backend(place(lambda x: x, 1)) as backend:
        if matrix.zeros:
            with pytest.raises(ValueError, match="zero points"):
                backend.lookup(Embedding(matrix), ids)
            return
        rows = backend.lookup(Embedding(matrix, scale=3.0), ids)
    np.testing.assert_allclose(rows, 3 * read_floats(matrix)[ids], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("quant_type", [QuantType.Q8_0, QuantType.Q4_K, QuantType.Q6_K])
def test_rounding_inputs_costs_under_a_percent(variant, tensors, quant_type):
    inputs = np.random.default_rng(0).standard_normal((5, 512), np.float32)
    inputs[:, 32:64] = 0
    assert_product(tensors.matrix(64, 512, quant_type), inputs, 0.01)


@pytest.mark.parametrize(
    ("quant_type", "codes", "byte"),
    [
        (QuantType.Q2_K, slice(0, 80), 0xFF),
        (QuantType.Q4_K, slice(16, None), 0xFF),
        (QuantType.Q5_K, slice(16, None), 0xFF),
        (QuantType.Q6_K, slice(0, 192), 0xFF),
        (QuantType.Q8_0, slice(2, None), 0x80),
        (QuantType.IQ4_NL, slice(2, None), 0x00),
        (QuantType.MXFP4, slice(1, None), 0x77),
    ],
)
def test_the_largest_codes_and_inputs_do_not_overflow(variant, tensors, quant_type, codes, byte):
    matrix = tensors.matrix(8, 256, quant_type)
    blocks = read_bytes(matrix.data).reshape(-1, quant_type.block_bytes)
    blocks[:, codes] = byte
    inputs = np.outer([1, -1, 1, -1], np.ones(256)).astype(np.float32)
    assert_product(replace(matrix, data=tensors.append(blocks)), inputs, 1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_survives_rounding(variant, tensors, bad):
    inputs = np.ones((4, 256), np.float32)
    inputs[0, 77] = bad
    with product(tensors.matrix(8, 256, QuantType.Q4_K)) as backend:
        assert not np.isfinite(forward(backend, inputs[:1])).any()
        assert np.isfinite(forward(backend, inputs)).any(axis=1).tolist() == [
            False,
            True,
            True,
            True,
        ]


def test_a_tensor_whose_bytes_do_not_match_its_shape_never_reaches_a_kernel(tensors):
    matrix = replace(tensors.matrix(8, 256, QuantType.Q4_K), shape=(9, 256), name="blk.0.odd")
    with pytest.raises(ModelError, match=r"blk\.0\.odd in Q4_K"):
        product(matrix).__enter__()


def test_embedding_from_a_file_that_shrank_fails_clearly(tensors):
    embedding = Embedding(tensors.matrix(64, 32))
    with cpu_backend(place(lambda x: x, 1)) as backend:
        backend.lookup(embedding, [63])
        tensors.path.write_bytes(bytes(1000))
        with pytest.raises(InferenceError, match="has become shorter"):
            backend.lookup(embedding, [0, 63])
        with pytest.raises(ValueError, match="outside the vocabulary"):
            backend.lookup(embedding, [64])


def test_a_variant_can_be_forced(variant):
    assert kernel_variant() == variant


def test_an_unknown_variant_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv(VARIANT_SETTING, "mmx")
    with pytest.raises(DeviceError, match=r"'mmx'.*portable"):
        kernel_variant()
