"""Naming a kernel: enough to compile it, find it in the cache and launch it."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

Constant = bool | int | float
Grid = tuple[int, int, int]
# By the names that the kernel declares, in its order. A struct is a dict, and an array a list.
Arguments = Mapping[str, Any]
Flatten = Callable[[Any], Iterable[Any]]


class Target(NamedTuple):
    """What kernels are compiled and tiled for."""

    capability: int  # 90 for sm_90
    shared_bytes: int  # the most one block may have
    multiprocessors: int

    def room(self, blocks: int) -> int:
        """The shared memory that each of so many blocks may take of one multiprocessor."""
        return self.shared_bytes if blocks == 1 else self.shared_bytes // blocks - 1024

    @property
    def is_roomy(self) -> bool:
        """Like an H100, with over twice the shared memory of a GeForce card."""
        return self.shared_bytes >= 200 << 10

    @property
    def overlaps_kernels(self) -> bool:
        return self.capability >= 90

    @property
    def copies_in_background(self) -> bool:
        return self.capability >= 80

    @property
    def copies_in_bulk(self) -> bool:
        return self.capability >= 90

    @property
    def has_warpgroups(self) -> bool:
        """Hopper's own matrix instructions, which no later GPU has."""
        return self.capability == 90

    @property
    def sums_halves_faster(self) -> bool:
        """GeForce tensor cores sum in float32 at half their rate. The others listed do not."""
        return self.capability not in (80, 90, 100, 103)


class CudaKernel(NamedTuple):
    """A kernel struct from one of the headers; see common.cuh. The launcher fills in `fields`."""

    header: str
    struct: str
    fields: tuple[str, ...] = ()


class TritonKernel(NamedTuple):
    module: str
    function: str
    argument_types: tuple[str, ...]
    constants: tuple[tuple[str, Constant], ...]
    warps: int
    stages: int
    fields: tuple[str, ...] = ()


Kernel = CudaKernel | TritonKernel


@dataclass(frozen=True)
class Binary:
    """A compiled kernel. A CUDA kernel carries its own thread count and shared memory."""

    image: bytes
    entry: str
    threads: int = 0
    shared_bytes: int = 0
    parameters: int = 1


def field_names(value: Any, path: str = "") -> Iterator[str]:
    """Each number's name as C++ spells it, such as `norms[1].output`."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from field_names(inner, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from field_names(inner, f"{path}[{index}]")
    else:
        yield path


def flattener(example: Arguments | list[Any]) -> Flatten:
    """What gives the numbers in arguments of this shape. It knows where they nest, because asking
    each for its type would slow every launch."""
    members: Flatten = iter if isinstance(example, list) else dict.values
    nested = [
        (index, flattener(member))
        for index, member in enumerate(members(example))
        if isinstance(member, dict | list)
    ][::-1]

    def flatten(arguments: Any) -> list[float]:
        values = [*members(arguments)]
        for index, inner in nested:
            values[index : index + 1] = inner(values[index])
        return values

    return flatten if nested else members


def read_traits(traits: Sequence[int]) -> tuple[int, int, struct.Struct]:
    """A compiled CUDA kernel's threads, shared bytes, and the layout of its arguments."""
    threads, shared_bytes, *codes = traits
    return threads, shared_bytes, struct.Struct(bytes(codes))


@lru_cache(maxsize=1024, typed=True)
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
