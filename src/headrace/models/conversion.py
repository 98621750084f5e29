"""How llama.cpp's converter reorders matrices, for an adapter and a model in other containers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.adapter import Adapter, Update
from headrace.checkpoint.derived import derived
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_floats
from headrace.layers.ops import Attention, GatedDeltaNet, Linear, MergedLinear
from headrace.layers.values import Value
from headrace.models.decoder import Decoder

Order = NDArray[np.intp]


class Reordering(NamedTuple):
    """Row or column i of the model's matrix is `order[i]` of the adapter's."""

    order: Order
    of_columns: bool = False

    def applied_to(self, update: Update) -> Update:
        axis, half = (1, update.a) if self.of_columns else (0, update.b)
        rows, columns = half.shape
        moved = derived(
            half, (rows, columns), half.quant_type, lambda: read_floats(half).take(self.order, axis)
        )
        return update._replace(a=moved) if self.of_columns else update._replace(b=moved)


def reorderings(
    decoder: Decoder, adapter: Adapter, values: Sequence[Value]
) -> dict[Tensor, Reordering]:
    """For each matrix among the model's `values` that the adapter has in another order."""
    paired = decoder.pairs_rope_rows and decoder.is_gguf != adapter.is_gguf
    tiled = decoder.tiles_heads and adapter.is_gguf
    converted: dict[Tensor, Reordering] = {}
    for value in values:
        match value.op, *(each.op for each in value.inputs):
            case Attention() as op, MergedLinear(parts) if paired:
                for part in parts[:2]:
                    halves = np.arange(part.width()).reshape(-1, 2, op.head_dim // 2)
                    converted[part.weight] = Reordering(halves.swapaxes(1, 2).ravel())
            case GatedDeltaNet() as net, MergedLinear(parts) if net.tiled != tiled:
                sizes = net.value_dim, net.value_dim, 1, 1  # of a head in qkv, z, a and b
                for part, size in zip(parts, sizes, strict=True):
                    converted[part.weight] = Reordering(_tiled(net, size, part.width()))
            case Linear(weight), GatedDeltaNet() as net if net.tiled != tiled:
                converted[weight] = Reordering(_tiled(net, net.value_dim, net.width()), True)
    if not adapter.is_gguf:
        return converted
    return {weight: one._replace(order=np.argsort(one.order)) for weight, one in converted.items()}


def _tiled(net: GatedDeltaNet, head_size: int, count: int) -> Order:
    """Of `count` rows, which end with the value heads."""
    first = count - net.value_heads * head_size
    heads = np.arange(first, count).reshape(net.key_heads, -1, head_size)
    return np.concatenate([np.arange(first), heads.swapaxes(0, 1).ravel()])
