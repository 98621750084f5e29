"""How weights are stored: each encoding's block geometry."""

from enum import Enum


class QuantType(Enum):
    """A row is a run of blocks, each `block_weights` weights in `block_bytes` bytes.

    `code` is the ggml type id; encodings that only safetensors files have count from 1000.
    """

    F32 = (0, 1, 4)
    F16 = (1, 1, 2)
    BF16 = (30, 1, 2)
    Q4_0 = (2, 32, 18)
    Q4_1 = (3, 32, 20)
    Q5_0 = (6, 32, 22)
    Q5_1 = (7, 32, 24)
    Q8_0 = (8, 32, 34)
    Q2_K = (10, 256, 84)
    Q3_K = (11, 256, 110)
    Q4_K = (12, 256, 144)
    Q5_K = (13, 256, 176)
    Q6_K = (14, 256, 210)
    IQ2_XXS = (16, 256, 66)
    IQ2_XS = (17, 256, 74)
    IQ3_XXS = (18, 256, 98)
    IQ1_S = (19, 256, 50)
    IQ4_NL = (20, 32, 18)
    IQ3_S = (21, 256, 110)
    IQ2_S = (22, 256, 82)
    IQ4_XS = (23, 256, 136)
    IQ1_M = (29, 256, 56)
    MXFP4 = (39, 32, 17)
    IQ1_XXXS = (66, 256, 38)
    FP8 = (1000, 1, 1)
    NVFP4 = (1001, 16, 8)

    def __init__(self, code: int, block_weights: int, block_bytes: int) -> None:
        self.code = code
        self.block_weights = block_weights
        self.block_bytes = block_bytes

    def nbytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes
