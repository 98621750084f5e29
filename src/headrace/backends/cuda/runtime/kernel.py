"""Naming a kernel: enough to compile it, find it in the cache and launch it."""

from dataclasses import dataclass
from typing import NamedTuple

Constant = bool | int | float
Grid = tuple[int, int, int]


class Target(NamedTuple):
    """What kernels are compiled and tiled for."""

    capability: int  # 90 for sm_90
    shared_bytes: int  # the most one block may have
    multiprocessors: int

    @property
    def overlaps_kernels(self) -> bool:
        return self.capability >= 90

    @property
    def copies_in_bulk(self) -> bool:
        return self.capability >= 90


class CudaKernel(NamedTuple):
    """A kernel struct from one of the headers in kernels/; see common.cuh."""

    header: str
    struct: str


class TritonKernel(NamedTuple):
    module: str
    function: str
    argument_types: tuple[str, ...]
    constants: tuple[tuple[str, Constant], ...]
    warps: int
    stages: int


Kernel = CudaKernel | TritonKernel


@dataclass(frozen=True)
class Binary:
    """A compiled kernel. A CUDA kernel carries its own thread count and shared memory."""

    image: bytes
    entry: str
    threads: int = 0
    shared_bytes: int = 0
    parameters: int = 1


def template(name: str, *arguments: str | int) -> str:
    """A C++ template's instance."""
    spelled = (str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)
    return f"{name}<{', '.join(spelled)}>"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two_above(a: int) -> int:
    """The least power of two that is at least `a`."""
    return 1 << (a - 1).bit_length()
