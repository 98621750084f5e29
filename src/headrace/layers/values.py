"""Values, and the operations that connect them.

A model's forward pass runs once, at load. Calling an operation computes nothing: it returns a value
that remembers how it is made, and a `Trace` lists those values for a backend.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from headrace.layers.caches import CacheSpec

if TYPE_CHECKING:
    from headrace.layers.ops import Linear


class Op(ABC):
    """Names stored tensors and holds no data. It compares by identity, so that a backend can key
    what it has loaded on it."""

    @abstractmethod
    def width(self, *inputs: int) -> int:
        """Of the output, given those of the inputs."""

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        """An operation without any works row by row."""
        return ()

    @property
    def linears(self) -> tuple["Linear", ...]:
        """The dense matrices that stay resident for it."""
        return ()

    @property
    def dense_bytes(self) -> int:
        return sum(linear.weight.nbytes for linear in self.linears)

    def __call__(self, *inputs: "Value") -> "Value":
        return Value(self.width(*(value.width for value in inputs)), self, inputs)


@dataclass(frozen=True, eq=False)
class Value:
    """One row of `width` numbers for each token."""

    width: int
    op: Op = field(repr=False)
    inputs: tuple["Value", ...] = field(repr=False)

    def __add__(self, other: "Value") -> "Value":
        return Add()(self, other)


@dataclass(frozen=True, eq=False)
class Add(Op):
    """residual + scale * x."""

    scale: float = 1.0

    def width(self, *inputs: int) -> int:
        residual, x = inputs
        assert residual == x, f"cannot add a row of {x} to one of {residual}"
        return residual
