"""A model's tensors, from either container, with shapes checked and a record of those taken."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import shown
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.slices import row_range
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_bytes
from headrace.errors import ModelError
from headrace.layers.ops import Linear

# Other modalities, the MTP block, rotary caches, and the scales of activations and KV caches,
# which are not quantised here.
UNUSED_BY_THE_TEXT_MODEL = re.compile(
    r"""(v|a|mm)\..* | (.*\.)?(visual|vision_(tower|model)|multi_modal_projector|mtp)\..*
    | (.*\.)?(audio_tower|embed_(vision|audio)|vision_embedder)\..*
    | .*\.(inv_freq|(cos|sin)_cached|(q|k|v|kv|prob|input)_(scale|zero_point))""",
    re.VERBOSE,
)
EMBEDDING = "embed_tokens.weight"


class Name(NamedTuple):
    """What each container calls a tensor or a module. A bar separates other spellings."""

    gguf: str = ""
    safetensors: str = ""

    def dot(self, suffix: str) -> "Name":
        return Name(*("|".join(f"{n}.{suffix}" for n in own.split("|") if n) for own in self))


class WeightLoader:
    """Names are those of the language model, or of one layer for what `layer` returns.

    None in a shape allows any size, and axes of length one may come and go.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.is_gguf = checkpoint.is_gguf
        self.index = 0  # of the layer
        self._checkpoint = checkpoint
        self.modules: dict[Tensor, Name] = {}  # the linear layers' matrices, for an adapter
        self._scope = Name()
        self._unused = {*checkpoint.tensors, *checkpoint.unreadable}
        self._prefixes = [""] if self.is_gguf else self._language_model_prefixes()

    def layer(self, index: int, safetensors: str = "") -> Self:
        """`safetensors` replaces the usual `layers.N` there."""
        scoped = self.within(Name(f"blk.{index}", safetensors or f"layers.{index}"))
        scoped.index = index
        return scoped

    def within(self, name: Name) -> Self:
        scoped = copy.copy(self)
        scoped._scope = self._scoped(name)
        if self._spellings(name):
            scoped._prefixes = [f"{whole}." for whole in self._names(name)]
        return scoped

    def has(self, name: Name) -> bool:
        return any(map(self._exists, self._names(name)))

    def take(self, name: Name, *shape: int | None) -> Tensor:
        found = next(filter(self._exists, self._names(name)), None)
        if found is None:
            raise ModelError(
                f"{self._checkpoint.name} lacks the tensor {self._names(name)[0]}. "
                "Check that it is a whole language model, or download it again."
            )
        if found in self._checkpoint.unreadable:
            raise self.unreadable(found, self._checkpoint.unreadable[found])
        self._unused.discard(found)
        return _shaped(self._checkpoint.tensors[found], shape)

    def plain(self, name: Name, *shape: int | None) -> Tensor:
        """A tensor that is not read by a matrix kernel, and so cannot have separate scales."""
        tensor = self.take(name, *shape)
        if tensor.scales:
            raise self.unreadable(tensor.name, f"is {tensor.quant_type.name} but not a projection")
        return tensor

    def integers(self, name: Name, count: int) -> Callable[[], NDArray[np.int64]]:
        """What reads a vector of 64-bit integers."""
        stored = self._checkpoint.integers
        found = next((whole for whole in self._names(name) if whole in stored), None)
        if found is None or stored[found].nbytes != 8 * count:
            raise ModelError(
                f"{self._checkpoint.name} needs {count} 64-bit integers in {self._names(name)[0]}. "
                "Download or convert the model again."
            )
        self._unused.discard(found)
        return lambda: read_bytes(stored[found]).view(np.int64)

    def linear(
        self, name: Name, rows: int | None, columns: int | None, bias: bool = False
    ) -> Linear:
        """GGUF has no setting for biases, so there one is also taken wherever it exists."""
        weight = self.take(name.dot("weight"), rows, columns)
        self.modules[weight] = self._scoped(name)
        if bias or (self.is_gguf and self.has(name.dot("bias"))):
            return Linear(weight, self.plain(name.dot("bias"), weight.shape[0]))
        return Linear(weight)

    def linears(
        self, rows: dict[Name, int], columns: int, fused: Name, bias: bool = False
    ) -> list[Linear]:
        """Several with one input, which a file may hold one after another as `fused`."""
        if not self.has(fused.dot("weight")):
            return [self.linear(name, count, columns, bias) for name, count in rows.items()]
        whole, counts = self.linear(fused, sum(rows.values()), columns, bias), [*rows.values()]
        parts = [_rows_of(whole, sum(counts[:i]), count) for i, count in enumerate(counts)]
        for part, name in zip(parts, rows, strict=True):
            self.modules[part.weight] = self._scoped(name)
        return parts

    def ignore(self, *names: Name) -> None:
        """Tensors that some files keep, and the model does not use."""
        self._unused.difference_update(whole for name in names for whole in self._names(name))

    def ignore_layers_from(self, first: int) -> None:
        """Some files number an MTP block on from the model's own layers."""
        for name in list(self._unused):
            layer = re.search(r"(?:^blk|\blayers)\.([0-9]{1,9})\.", name)
            if layer and int(layer[1]) >= first:
                self._unused.remove(name)

    def refuse_leftovers(self) -> None:
        """A tensor that nothing took, such as a bias, would have changed the results."""
        left = [
            name
            for name in self._unused
            if not UNUSED_BY_THE_TEXT_MODEL.fullmatch(name) and not self._is_gptq_bias(name)
        ]
        if left:
            raise ModelError(
                f"{self._checkpoint.name} has tensors that are not supported in this architecture "
                f"({len(left)}, starting with {shown(min(left))}), and it would give wrong answers "
                "without them. Use a release of the model that has none."
            )

    def unreadable(self, name: str, reason: str) -> ModelError:
        return ModelError(
            f"The tensor {name} of {self._checkpoint.name} {reason}. "
            "Use another quantisation of the model."
        )

    def _is_gptq_bias(self, name: str) -> bool:
        """AutoGPTQ saves a bias of zeros for each layer that has none."""
        weight = self._checkpoint.tensors.get(name.removesuffix(".bias") + ".weight")
        return weight is not None and weight.quant_type in (QuantType.GPTQ4, QuantType.GPTQ8)

    def _language_model_prefixes(self) -> list[str]:
        """Any wrapper used in training adds its own name, and the head may lie outside each."""
        tables = [name for name in self._unused if f".{name}".endswith(f".{EMBEDDING}")]
        own = [name for name in tables if not UNUSED_BY_THE_TEXT_MODEL.fullmatch(name)]
        parts = min(own, key=len, default=f"model.{EMBEDDING}").split(".")[:-2][:16]
        return ["".join(f"{part}." for part in parts[:n]) for n in range(len(parts), -1, -1)]

    def _scoped(self, name: Name) -> Name:
        """From the language model down, in both containers."""
        wholes = (
            product(*(own.split("|") for own in pair))
            for pair in zip(self._scope, name, strict=True)
        )
        return Name(*("|".join(".".join(filter(None, one)) for one in each) for each in wholes))

    def _exists(self, name: str) -> bool:
        return name in self._checkpoint.tensors or name in self._checkpoint.unreadable

    def _spellings(self, name: Name) -> list[str]:
        return [*filter(None, (name.gguf if self.is_gguf else name.safetensors).split("|"))]

    def _names(self, name: Name) -> list[str]:
        return [prefix + own for prefix in self._prefixes for own in self._spellings(name)]


def _rows_of(linear: Linear, start: int, count: int) -> Linear:
    bias = linear.bias
    if bias:
        column = replace(bias, shape=(*bias.shape, 1))
        bias = replace(row_range(column, start, count), shape=(count,))
    return Linear(row_range(linear.weight, start, count), bias)


def _shaped(tensor: Tensor, shape: Sequence[int | None]) -> Tensor:
    if len(tensor.shape) == len(shape) and all(
        size > 0 and expected in (None, size)
        for size, expected in zip(tensor.shape, shape, strict=True)
    ):
        return tensor
    wanted = tuple(size or 0 for size in shape)
    same_weights = _squeezed(tensor.shape) == _squeezed(wanted) and all(wanted)
    if same_weights and tensor.shape[-1] == wanted[-1] and not tensor.scales:
        return replace(tensor, shape=wanted)
    raise ModelError(
        f"{tensor.name} in {tensor.data.path} has the shape {list(tensor.shape)}, where the "
        f"model's settings call for [{', '.join(str(size or 'any') for size in shape)}]. "
        "Download or convert the model again."
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
