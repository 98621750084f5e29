"""Matrix kernels fit the GPU that they are cut for, at the sizes of real models."""

import pytest
from support.emulation import TARGETS, shared_bytes

from headrace.backends.cuda.ops.gemm.launch import tile
from headrace.backends.cuda.ops.gemm.tiling import Form, Shape

PANEL_BYTES = {
    "Q8_0": 272,
    "Q4_K": 144,
    "Q5_K": 176,
    "Q6_K": 210,
    "IQ2_XS": 74,
    "MXFP4": 136,
    "NVFP4": 128,
    "FP8": 256,
    "BF16": 512,
}
# Rows and columns in Qwen3.6-35B-A3B and 27B, Qwen3.8-2.4T, gpt-oss and Granite.
DENSE = (8192, 2048), (2048, 4096), (248320, 2048), (5120, 17408), (1024, 5120), (512, 1024)
EXPERTS = (512, 2048), (2048, 512), (2048, 8192), (2880, 2880)


def products(decoder, tokens):
    for rows, columns in DENSE + EXPERTS:
        if "_K" in decoder or "IQ" in decoder:
            columns -= columns % 256
        form = Form(decoder, rows, columns, rows * columns * PANEL_BYTES[decoder] // 256)
        if (rows, columns) in DENSE:
            yield Shape(form, form, "STORE", "DENSE", 1, 0)
        else:
            yield Shape(form, form, "GATE", "TO_EXPERTS", 8, min(8 * tokens, 256))


def sizes(target, token_counts, work):
    kernels = {
        tile((shape,), tokens, work, target).kernel
        for decoder in PANEL_BYTES
        for tokens in token_counts
        for shape in products(decoder, tokens)
    }
    kernels = sorted(kernels)
    return dict(zip(kernels, shared_bytes(kernels, target), strict=True))


@pytest.mark.parametrize("capability", [75, 86, 90])
def test_steps_fit_the_shared_memory(capability):
    target = TARGETS[capability]
    taken = sizes(target, (1, 4, 8, 16, 32, 64), work="step")
    assert not [kernel for kernel, nbytes in taken.items() if nbytes > target.shared_bytes]


@pytest.mark.parametrize(
    ("capability", "kib", "reserved"), [(75, 64, 0), (80, 164, 1), (86, 100, 1)]
)
def test_two_blocks_of_a_prompt_share_a_multiprocessor(capability, kib, reserved):
    taken = sizes(TARGETS[capability], (1024,), work="prompt")
    assert not [kernel for kernel, nbytes in taken.items() if nbytes > (kib // 2 - reserved) << 10]
