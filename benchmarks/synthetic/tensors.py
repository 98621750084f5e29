"""Random tensors in each encoding.

Every tensor has its own random stream, seeded by its name, so a file's bytes do not depend on
the order in which threads write it.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

Q2_0, IQ1_XXXS = 42, 66  # not in the gguf package
BLOCK_SIZES = {**gguf.GGML_QUANT_SIZES, Q2_0: (64, 18), IQ1_XXXS: (256, 38)}
# Per type: byte offset of the block scale, spread of random codes, dmin/d for a zero mean.
RANDOM_BLOCK = {
    Type.Q8_0: (0, 74.0, None),
    Type.Q5_0: (0, 9.25, None),
    Q2_0: (0, 1.22, None),
    Type.Q2_K: (80, 13.9, 1.5),
    Type.Q3_K: (108, 43.3, None),
    Type.Q4_K: (0, 258.0, 7.5),
    Type.Q5_K: (0, 527.0, 15.5),
    Type.Q6_K: (208, 1367.0, None),
    Type.IQ4_NL: (0, 67.4, None),
    Type.IQ4_XS: (0, 1247.0, None),
    IQ1_XXXS: (0, 5.9, None),
}
MXFP4_SPREAD = 5.85

Rng = np.random.Generator
Deviation = float | np.ndarray  # of a whole matrix, or a column that has one for each row


@dataclass(frozen=True)
class Tensor:
    """`make` returns one of its equal `pieces`. Without it, the tensor is a hole of zeros."""

    name: str
    shape: tuple[int, ...]
    type: int
    make: Callable[[Rng], np.ndarray] | None
    pieces: int = 1

    @property
    def nbytes(self) -> int:
        block, size = BLOCK_SIZES[self.type]
        return int(np.prod(self.shape)) // block * size


def rng_for(name: str) -> Rng:
    return np.random.Generator(np.random.SFC64(zlib.crc32(name.encode())))


def normal(rng: Rng, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


def random_bytes(rng: Rng, count: int) -> np.ndarray:
    return rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]


def random_blocks(shape: tuple[int, ...], type_: int, std: Deviation, rng: Rng) -> np.ndarray:
    """Valid blocks whose weights have mean zero and about the given deviation."""
    block, size = BLOCK_SIZES[type_]
    data = random_bytes(rng, int(np.prod(shape)) // block * size).reshape(*shape[:-1], -1, size)
    if type_ == Type.MXFP4:
        data[..., 0] = 128 + np.round(np.log2(std / MXFP4_SPREAD))
    elif type_ == Type.BF16:  # one exponent, which is far quicker than normal draws
        words = data.view(np.uint16)
        words &= 0x807F
        words |= (127 + round(np.log2(std / 1.5))) << 7
    else:
        offset, spread, minimum = RANDOM_BLOCK[type_]
        halves = data.view(np.float16)[..., offset // 2 :]
        if type_ == Q2_0:  # its codes run from -1 to 2, so the scales keep their random signs
            words = halves.view(np.uint16)[..., 0]
            words &= 0x8000
            words |= np.float16(std / spread).view(np.uint16)
        else:
            halves[..., 0] = std / spread
        if minimum:
            halves[..., 1] = minimum * std / spread
    return data.reshape(*shape[:-1], -1)


def linear(name: str, *shape: int, type_: int = Type.Q8_0, gain: Deviation = 1.0) -> Tensor:
    return Tensor(name, shape, type_, partial(random_blocks, shape, type_, gain / shape[-1] ** 0.5))


def floats(
    name: str, *shape: int, mean: float | np.ndarray = 0.0, std: float = 0.02, type_: int = Type.F32
) -> Tensor:
    def make(rng: Rng) -> np.ndarray:
        return gguf.quantize(mean + std * normal(rng, *shape), type_)

    return Tensor(name, shape, type_, make)


def in_layer(layer: int, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    return (replace(tensor, name=f"blk.{layer}.{tensor.name}") for tensor in tensors)
