"""The CPU backend's memory. It is declared first and allocated on `load`, so the planner counts
the very declarations that the backend lives by."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from headrace.arrays import Bytes, Floats
from headrace.backends.cpu import _kernels, kernel_variant
from headrace.backends.placement import Use
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_floats
from headrace.errors import DeviceError

T = TypeVar("T")
Later = Callable[[], T]

FLOAT_BYTES = 4
CACHE_LINE = 64
# Inputs are kept both as floats and rounded.
STRIP_BYTES = _kernels.STRIP_WEIGHTS * FLOAT_BYTES + _kernels.ROUNDED_STRIP_BYTES


class Scratch(NamedTuple):
    """Bytes in each of the buffers that the native kernels share."""

    inputs: int = 0
    unit_inputs: int = 0
    gate_up: int = 0
    router: int = 0
    expert_outputs: int = 0
    partials: int = 0
    remainders: int = 0


class Memory:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._used = Counter[Use]()
        self._scratch = Scratch()
        self._later: list[Any] = []
        self.runner = self.later(lambda: start_runner(self._scratch, threads))

    def used(self, use: Use) -> int:
        return self._used[use] + (sum(self._scratch) if use == "workspace" else 0)

    def later(self, make: Later[T], nbytes: int = 0, use: Use = "dense") -> Later[T]:
        """Something that takes so many bytes, made once on `load` and dropped on `close`."""
        self._used[use] += nbytes
        self._later.append(made := cache(make))
        return made

    def count(self, nbytes: int, use: Use) -> None:
        """For what comes and goes, or is allocated together with more."""
        self._used[use] += nbytes

    def reserve(self, nbytes: int, use: Use) -> Later[Bytes]:
        return self.later(lambda: allocate(nbytes), nbytes, use)

    def floats(self, tensor: Tensor) -> Later[Floats]:
        """Room for a small tensor as floats. The caller reads it once, and keeps it."""
        self.count(FLOAT_BYTES * prod(tensor.shape), "dense")
        return lambda: read_floats(tensor).ravel()

    def scratch(self, needed: Scratch) -> None:
        self._scratch = Scratch(*map(max, self._scratch, needed))

    def load(self) -> None:
        for made in self._later:
            made()

    def close(self) -> None:
        for made in self._later:
            made.cache_clear()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def input_bytes(rows: int, width: int) -> int:
    return rows * -(-width // _kernels.STRIP_WEIGHTS) * STRIP_BYTES


def unit_scratch(width: int, rows: int) -> Scratch:
    """What `rows` applications of MLPs need between their two halves."""
    rows = min(rows, _kernels.UNIT_ROWS)
    return Scratch(unit_inputs=input_bytes(rows, width), gate_up=rows * 2 * width * FLOAT_BYTES)


def allocate(nbytes: int, alignment: int = CACHE_LINE) -> Bytes:
    """Zeros. Large ones become resident only as they are written."""
    padded = np.zeros(nbytes + alignment, np.uint8)
    start = -padded.ctypes.data % alignment
    return padded[start : start + nbytes]


def start_runner(scratch: Scratch, threads: int) -> _kernels.Runner:
    """Its threads end when the last reference to it goes."""
    try:
        return _kernels.Runner(kernel_variant(), threads, *map(allocate, scratch))
    except RuntimeError as error:
        raise DeviceError(f"Cannot start {threads} threads: {error}; lower --threads") from error
