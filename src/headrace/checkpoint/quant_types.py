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
    GGML_NVFP4 = (40, 64, 36)
    Q2_0 = (42, 64, 18)
    FP8 = (43, 1, 1)
    IQ1_XXXS = (66, 256, 38)
    # The others have their scales apart, and fill each byte or 32-bit word from its low end.
    NVFP4 = (1001, 16, 8)
    FP4 = (1002, 32, 16)  # MXFP4 in safetensors
    INT4 = (1003, 32, 16)  # unsigned; without zero points, less 8
    INT8 = (1004, 32, 32)
    UINT8 = (1005, 32, 32)  # without zero points, less 128
    # Transposed, as are their scales and zero points.
    GPTQ4 = (1006, 32, 16)  # words of [columns / 8, rows]
    GPTQ8 = (1007, 32, 32)  # words of [columns / 4, rows]
    AWQ4 = (1008, 32, 16)  # words of [columns, rows / 8], with rows 0, 2, 4, 6, 1, 3, 5, 7 in each
    E8M0 = (1009, 1, 1)  # a power of two; only for scales

    def __init__(self, code: int, block_weights: int, block_bytes: int) -> None:
        self.code = code
        self.block_weights = block_weights
        self.block_bytes = block_bytes

    def nbytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes

    @property
    def bits(self) -> int:
        """Of a weight, in an encoding whose scales are apart."""
        return 8 * self.block_bytes // self.block_weights


WEIGHT_TYPES = tuple(quant_type for quant_type in QuantType if quant_type is not QuantType.E8M0)
TRANSPOSED_TYPES = QuantType.GPTQ4, QuantType.GPTQ8, QuantType.AWQ4
GROUPED_TYPES = QuantType.INT4, QuantType.INT8, QuantType.UINT8, *TRANSPOSED_TYPES
