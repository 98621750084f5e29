"""The tables that codes index, for the reference decoder and for both sets of kernels."""

import numpy as np
from numpy.typing import NDArray

from headrace.arrays import Floats
from headrace.checkpoint.quant_types import QuantType

GRID_TYPES = (
    QuantType.IQ2_XXS, QuantType.IQ2_XS, QuantType.IQ2_S, QuantType.IQ3_XXS, QuantType.IQ3_S,
    QuantType.IQ1_S, QuantType.IQ1_M, QuantType.IQ1_XXXS,
)  # fmt: skip

# Bit i, least significant first, keeps row i of the IQ1_S grid for IQ1_XXXS. The selection comes
# from the iq1-narrow branch of Unsloth's fork of llama.cpp.
IQ1_XXXS_ROWS = bytes.fromhex(
    "4100100000001000000004806800000000000080100000000200000022940000"
    "08008040005400bc138100008190020400009010000000000000000200000040"
    "800820100008000000400008000000000010a004000000c400000d815ca42900"
    "100300000000401004012000000700114259121201e080880969a48209502d74"
    "75f5845c941811402a412220a00004a1c8139098201400000000a01400000818"
    "04004004b9082900290001000080440100020010040000000000200400404800"
    "400000002000000200000000004000c00100100000040000126c108513008001"
    "0804002000140020882000080000000001802040201010000000100000000000"
)


def grid(quant_type: QuantType) -> NDArray[np.int8]:
    """One of GRID_TYPES' codebooks: rows of eight values, or of four for the IQ3 types."""
    from gguf import quants

    if quant_type is QuantType.IQ1_XXXS:
        kept = np.unpackbits(np.frombuffer(IQ1_XXXS_ROWS, np.uint8), bitorder="little")
        return np.compress(kept.astype(bool), grid(QuantType.IQ1_S), axis=0)
    decoder = getattr(quants, quant_type.name)
    decoder.init_grid()
    return np.array(decoder.grid, np.int8).reshape(decoder.grid_shape)


def iq4_values() -> NDArray[np.int8]:
    """The sixteen levels of IQ4_NL and IQ4_XS."""
    from gguf import quants

    return np.array(quants.IQ4_NL.kvalues, np.int8)


def fp4_values() -> Floats:
    """E2M1, the codes of MXFP4 and NVFP4."""
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    return np.concatenate([magnitudes, -magnitudes])


def fp8_values() -> Floats:
    """E4M3 by byte. It has no infinities, and 0x7F and 0xFF are NaN."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
