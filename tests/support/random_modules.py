"""Random safetensors modules in the MX and grouped-integer formats, as (dtype, shape, bytes).

A scaling is "mx", "row", or "g" and the largest group size, then perhaps "-zeros" for
compressed-tensors' zero points or "-v2" for GPTQ's second format.
"""

import math

import numpy as np

from headrace.checkpoint.quant_types import TRANSPOSED_TYPES, QuantType


def quantization_config(quant_type, scaling):
    if quant_type is QuantType.AWQ4:
        return {"quant_method": "awq", "version": "GEMM"}
    if quant_type in TRANSPOSED_TYPES:
        layout = "gptq_v2" if "v2" in scaling else "gptq"
        return {"quant_method": "gptq", "desc_act": False, "checkpoint_format": layout}
    scheme = {"type": "int", "num_bits": quant_type.bits}
    groups = {f"{size}": {"weights": scheme | {"group_size": size}} for size in (32, 64, 128)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def random_module(rows, columns, quant_type, scaling, std, rng, float_entry):
    """Its entries by their last names. Codes and zero points take every value."""

    def noise(dtype, *shape):
        return dtype, shape, rng.integers(0, 256, math.prod(shape) * int(dtype[1:]) // 8, np.uint8)

    def sizes(spread, *shape):
        return std / spread * rng.uniform(0.6, 1.35, shape)

    if scaling == "mx":
        if quant_type is QuantType.FP4:
            name, codes, spread = "weight_packed", noise("U8", rows, columns // 2), 2.9
        else:
            finite = noise("U8", rows, columns)[2] & 0xFE
            name, codes, spread = "weight", ("F8_E4M3", (rows, columns), finite), 100
        powers = np.uint8(127 + np.rint(np.log2(sizes(spread, rows, columns // 32))))
        return {name: codes, "weight_scale": ("U8", powers.shape, powers)}

    bits, size = quant_type.bits, scaling.split("-")[0]
    groups = 1 if size == "row" else columns // math.gcd(columns, int(size[1:]))
    has_zeros = quant_type in TRANSPOSED_TYPES or "zeros" in scaling
    spread = 2**bits / math.sqrt(6 if has_zeros else 12)
    across, down = columns * bits // 32, -(-rows * bits // 32)
    if quant_type in TRANSPOSED_TYPES:
        shape = (columns, down) if quant_type is QuantType.AWQ4 else (across, rows)
        return {
            "qweight": noise("I32", *shape),
            "scales": float_entry(sizes(spread, groups, rows)),
            "qzeros": noise("I32", groups, down),
        }
    entries = {"weight_scale": float_entry(sizes(spread, rows, groups))}
    if quant_type is QuantType.INT8:
        return entries | {"weight": noise("I8", rows, columns)}
    entries["weight_packed"] = noise("I32", rows, across)
    entries["weight_shape"] = "I64", (2,), np.int64([rows, columns])
    return entries | ({"weight_zero_point": noise("I32", down, groups)} if has_zeros else {})
