"""The small tables of a mixture that the fast backends keep resident, as float32."""

from math import prod

import numpy as np

from headrace.arrays import Floats
from headrace.checkpoint.values import read_floats
from headrace.layers.ops import MoE, Router


def weight_scales(router: Router) -> Floats:
    """What multiplies each expert's weight."""
    scales = np.full(router.gate.width(), router.scale, np.float32)
    return scales * read_floats(router.expert_scales) if router.expert_scales else scales


def expert_bias_bytes(op: MoE) -> int:
    return sum(4 * prod(tensor.shape) for tensor in op.biases)


def expert_biases(op: MoE) -> list[Floats]:
    """Those of the gate, up and down matrices, each as [expert, row]."""
    together = np.hstack([read_floats(tensor) for tensor in op.biases])
    return np.hsplit(together, [op.expert_width, 2 * op.expert_width])
