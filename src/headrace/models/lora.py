"""Applying a LoRA adapter, by rewriting a traced model in operations that every backend has."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from headrace.arrays import Floats
from headrace.checkpoint.adapter import MERGE_IT, Adapter, Update
from headrace.checkpoint.damage import shown
from headrace.checkpoint.derived import derived
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.tensor import Tensor
from headrace.checkpoint.values import read_floats
from headrace.errors import ModelError
from headrace.layers.elementwise import Multiply, Slice, Unary
from headrace.layers.ops import GEGLU, MLP, SWIGLU, Linear, MergedLinear, MoE
from headrace.layers.trace import Trace
from headrace.layers.values import Op, Value
from headrace.models.conversion import reorderings
from headrace.models.decoder import Decoder
from headrace.models.loader import UNUSED_BY_THE_TEXT_MODEL, Name
from headrace.models.model import MTP, Model

RANK_STEP = 32  # a GPU multiplies rows of so many weights, so ranks are padded with zeros

# Whatever wrapped the language model in training comes before these.
_WITHIN_THE_MODEL = re.compile(r"(?:^|\.)(layers\.[0-9]+\..*|[^.]*)$")
_PLAIN_ACTIVATIONS: Mapping[object, Unary] = {SWIGLU: Unary("silu"), GEGLU: Unary("gelu_tanh")}


def adapted(decoder: Decoder, adapter: Adapter) -> Model:
    model = decoder.build()
    if adapter.is_gguf and adapter.architecture not in decoder.gguf_names:
        raise ModelError(
            f"{adapter.path} is for the architecture {shown(adapter.architecture)}, and the model "
            f"is {model.architecture}. Use the model that the adapter was trained on."
        )
    values = Trace.between(None, model.logits, *(model.mtp or ())).values
    targets = _targets(adapter, decoder.weights.modules)
    orders = reorderings(decoder, adapter, values)
    updates = {
        weight: orders[weight].applied_to(update) if weight in orders else update
        for weight, (_, update) in targets.items()
    }
    rewriter, new = _Rewriter(updates), dict[Value, Value]()
    for value in values:
        new[value] = rewriter.rewritten(value, tuple(new[each] for each in value.inputs))
    if left := [module for weight, (module, _) in targets.items() if weight not in rewriter.done]:
        raise _cannot_adapt(adapter, left)
    return replace(
        model,
        streams=tuple(new[stream] for stream in model.streams),
        logits=new[model.logits],
        mtp=model.mtp and MTP(*(new[value] for value in model.mtp)),
        _stages={},
    )


def _targets(adapter: Adapter, modules: Mapping[Tensor, Name]) -> dict[Tensor, tuple[str, Update]]:
    weights = {
        spelling: weight
        for weight, name in modules.items()
        for spelling in (name.gguf if adapter.is_gguf else name.safetensors).split("|")
    }
    targets: dict[Tensor, tuple[str, Update]] = {}
    unknown = []
    for module, update in adapter.updates.items():
        if UNUSED_BY_THE_TEXT_MODEL.fullmatch(module):
            continue
        within = None if adapter.is_gguf else _WITHIN_THE_MODEL.search(module)
        weight = weights.get(within[1] if within else module)
        if weight is None or weight in targets:
            unknown.append(module)
        elif (shape := (update.b.shape[0], update.a.shape[1])) != weight.shape:
            raise ModelError(
                f"{adapter.path} adapts {shown(module)} as {list(shape)}, but the model's is "
                f"{list(weight.shape)}. Use the model that the adapter was trained on."
            )
        else:
            targets[weight] = module, update
    if unknown or not targets:
        raise _cannot_adapt(adapter, unknown or list(adapter.updates))
    return targets


def _cannot_adapt(adapter: Adapter, modules: Sequence[str]) -> ModelError:
    more = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
    return ModelError(
        f"{adapter.path} adapts {shown(min(modules))}{more}. This model lacks that, or it is a "
        "router, a routed expert or another part that cannot be adapted at run time. Check that "
        f"the adapter is for this model. If so: {MERGE_IT}"
    )


class _Rewriter:
    def __init__(self, updates: dict[Tensor, Update]) -> None:
        self._updates = updates
        self._low_rank: dict[tuple[tuple[Tensor, float], ...], tuple[Linear, Linear]] = {}
        self.done: set[Tensor] = set()

    def rewritten(self, value: Value, inputs: tuple[Value, ...]) -> Value:
        match op := value.op:
            case Linear() | MergedLinear():
                return self._linear(op, *inputs)
            case MLP() if self._adapts(op) and op.activation in _PLAIN_ACTIVATIONS:
                return self._linear(op.down, self._activated(op, *inputs))
            case MoE(shared=MLP() as shared) if shared.activation in _PLAIN_ACTIVATIONS and (
                self._adapts(shared) or self._adapts(op.shared_gate)
            ):
                hidden = self._activated(shared, inputs[0])
                if op.shared_gate:
                    hidden = Multiply()(hidden, self._gate(op.shared_gate, inputs[0], hidden.width))
                routed = replace(op, shared=None, shared_gate=None)(*inputs)
                return routed + self._linear(shared.down, hidden)
        return replace(value, inputs=inputs)

    def _adapts(self, op: Op | None) -> bool:
        return op is not None and any(linear.weight in self._updates for linear in op.linears)

    def _linear(self, op: Linear | MergedLinear, x: Value) -> Value:
        if not self._adapts(op):
            return op(x)
        key = tuple((part.weight, part.scale) for part in op.linears)
        if key not in self._low_rank:  # an MTP block shares the head
            self._low_rank[key] = _low_rank(op.linears, self._updates)
        self.done.update(part.weight for part in op.linears)
        down, up = self._low_rank[key]
        return op(x) + up(down(x))

    def _activated(self, op: MLP, x: Value) -> Value:
        both, width = self._linear(MergedLinear((op.gate, op.up)), x), op.gate.width()
        gate = _PLAIN_ACTIVATIONS[op.activation](Slice(0, width)(both))
        return Multiply()(gate, Slice(width, width)(both))

    def _gate(self, op: Linear, x: Value, width: int) -> Value:
        """The sigmoid of a layer's one output, in `width` columns. Products spread it."""
        assert not op.bias

        def repeated(row: Tensor) -> Tensor:
            shape = RANK_STEP, row.shape[1]
            return derived(row, shape, QuantType.F32, lambda: read_floats(row).repeat(RANK_STEP, 0))

        wide = replace(op, weight=repeated(op.weight))
        if update := self._updates.get(op.weight):
            self._updates[wide.weight] = update._replace(b=repeated(update.b))
            self.done.add(op.weight)
        shape = width, RANK_STEP
        mean = derived(op.weight, shape, QuantType.F16, lambda: np.full(shape, 1 / RANK_STEP, "f"))
        return Unary("sigmoid")(Linear(mean)(self._linear(wide, x)))


def _low_rank(parts: Sequence[Linear], updates: Mapping[Tensor, Update]) -> tuple[Linear, Linear]:
    """Two products for all the parts: their `a`s stacked, and their `b`s along a diagonal."""
    placed, row, rank = [], 0, 0
    for part in parts:
        if update := updates.get(part.weight):
            placed.append((row, rank, update._replace(scale=update.scale * part.scale)))
            rank += update.a.shape[0]
        row += part.width()
    padded, first = -(-rank // RANK_STEP) * RANK_STEP, placed[0][2]
    down_shape, up_shape = (padded, first.a.shape[1]), (row, padded)
    one_scale = all(update.scale == first.scale for *_, update in placed)
    types = {half.quant_type for *_, update in placed for half in (update.a, update.b)}
    quant_type = types.pop() if one_scale and len(types) == 1 else QuantType.F32

    def down() -> Floats:
        matrix = np.zeros(down_shape, np.float32)
        matrix[:rank] = np.vstack([read_floats(update.a) for *_, update in placed])
        return matrix

    def up() -> Floats:
        matrix = np.zeros(up_shape, np.float32)
        for top, left, (_, b, scale) in placed:
            block = matrix[top : top + b.shape[0], left : left + b.shape[1]]
            block[:] = read_floats(b) * np.float32(1 if one_scale else scale)
        return matrix

    return (
        Linear(derived(first.a, down_shape, quant_type, down)),
        Linear(derived(first.b, up_shape, quant_type, up), scale=first.scale if one_scale else 1.0),
    )
