"""What the operations of layers/elementwise.py compute."""

from collections.abc import Callable

import numpy as np

from headrace.arrays import Floats
from headrace.backends.reference import maths
from headrace.checkpoint.tensor import Tensor
from headrace.layers.elementwise import GroupedRMSNorm, Multiply, Reorder, Scale, Slice, Unary
from headrace.layers.ops import GEGLU

Read = Callable[[Tensor], Floats]

FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    "sigmoid": maths.sigmoid,
    "silu": maths.silu,
    "gelu_tanh": lambda x: maths.activate(GEGLU, x, np.ones_like(x)),
    "tanh": np.tanh,
}


def apply(
    op: Slice | Reorder | Multiply | Scale | Unary | GroupedRMSNorm,
    read: Read,
    x: Floats,
    *others: Floats,
) -> Floats:
    match op:
        case Slice():
            return x[:, op.first : op.first + op.count]
        case Reorder():
            return x[:, op.columns]
        case Multiply():
            return x * others[0]
        case Scale():
            return x * np.float32(op.factor) * (read(op.weight) if op.weight else np.float32(1))
        case Unary():
            return np.float32(op.outer) * FUNCTIONS[op.kind](np.float32(op.inner) * x)
        case GroupedRMSNorm():
            return grouped_norm(op, read, x)


def grouped_norm(op: GroupedRMSNorm, read: Read, x: Floats) -> Floats:
    gain = read(op.weight) + np.float32(op.offset) if op.weight else np.ones(op.group, np.float32)
    groups = x.reshape(len(x), -1, op.group)
    return maths.rms_norm(groups, gain.reshape(-1, op.group), op.epsilon).reshape(x.shape)
