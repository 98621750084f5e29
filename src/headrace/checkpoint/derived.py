"""Small matrices that are worked out from stored ones, whenever a backend reads them."""

from collections.abc import Callable
from math import prod

import numpy as np

from headrace.arrays import Bytes, Floats
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Extent, Tensor


def derived(
    source: Tensor, shape: tuple[int, int], quant_type: QuantType, make: Callable[[], Floats]
) -> Tensor:
    """Messages call it by `source`'s name. `quant_type` must hold the values exactly; for any
    but a 16-bit float, F32 is used."""
    if quant_type not in (QuantType.F16, QuantType.BF16):
        quant_type = QuantType.F32

    def encoded() -> Bytes:
        values = np.ascontiguousarray(make(), np.float32).reshape(-1)
        if quant_type is QuantType.BF16:
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return values.astype(np.float16 if quant_type is QuantType.F16 else np.float32).view("u1")

    data = Extent(source.data.path, 0, quant_type.nbytes(prod(shape)), encoded)
    return Tensor(source.name, shape, quant_type, data)
