"""Plain operations on each token's row. They overwrite an input that has no later reader."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.tensor import Tensor
from headrace.layers.values import Op


@dataclass(frozen=True, eq=False)
class Slice(Op):
    """`count` columns, from `first` on."""

    first: int
    count: int

    def width(self, *inputs: int) -> int:
        assert 0 <= self.first <= inputs[0] - self.count, "the slice lies outside its row"
        return self.count


@dataclass(frozen=True, eq=False)
class Reorder(Op):
    """Column i is the input's column `columns[i]`."""

    columns: NDArray[np.intp]

    def width(self, *inputs: int) -> int:
        return len(self.columns)


@dataclass(frozen=True, eq=False)
class Multiply(Op):
    def width(self, *inputs: int) -> int:
        left, right = inputs
        assert left == right, f"cannot multiply a row of {left} by one of {right}"
        return left


@dataclass(frozen=True, eq=False)
class Scale(Op):
    """factor * weight * x. The weight is a vector of one number, or of one for each column."""

    factor: float = 1.0
    weight: Tensor | None = None

    def width(self, *inputs: int) -> int:
        assert not self.weight or self.weight.shape in ((1,), inputs), "the weight does not fit"
        return inputs[0]


@dataclass(frozen=True, eq=False)
class Unary(Op):
    """outer * kind(inner * x)."""

    kind: Literal["sigmoid", "silu", "gelu_tanh", "tanh"]
    inner: float = 1.0
    outer: float = 1.0

    def width(self, *inputs: int) -> int:
        return inputs[0]


def soft_cap(limit: float) -> Unary:
    return Unary("tanh", 1 / limit, limit)


@dataclass(frozen=True, eq=False)
class GroupedRMSNorm(Op):
    """Normalises each `group` columns by themselves. Any weight spans one group or the whole row,
    and scales by `offset + weight`."""

    group: int
    epsilon: float
    weight: Tensor | None = None
    offset: float = 0.0

    def width(self, *inputs: int) -> int:
        assert inputs[0] % self.group == 0, "the row is not whole groups"
        assert not self.weight or self.weight.shape in ((self.group,), inputs)
        return inputs[0]

    @property
    def spans_groups(self) -> bool:
        """Whether each group has weights of its own."""
        return self.weight is not None and self.weight.shape != (self.group,)
