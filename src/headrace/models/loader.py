"""A model's tensors, by their GGUF names, from either container."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import shown
from headrace.checkpoint.expert_set import ExpertSet
from headrace.checkpoint.slices import Stack, row_range
from headrace.checkpoint.tensor import Tensor
from headrace.errors import ModelError

# Names within a layer. Where there are several, the first that exists is taken.
SAFETENSORS_NAMES = {
    "attn_norm": ["input_layernorm.weight"],
    "attn_q": ["self_attn.q_proj.weight"],
    "attn_k": ["self_attn.k_proj.weight"],
    "attn_v": ["self_attn.v_proj.weight"],
    "attn_output": ["self_attn.o_proj.weight"],
    "attn_q_norm": ["self_attn.q_norm.weight"],
    "attn_k_norm": ["self_attn.k_norm.weight"],
    "attn_qkv": ["linear_attn.in_proj_qkv.weight"],
    "attn_gate": ["linear_attn.in_proj_z.weight"],
    "ssm_alpha": ["linear_attn.in_proj_a.weight"],
    "ssm_beta": ["linear_attn.in_proj_b.weight"],
    "ssm_a": ["linear_attn.A_log"],
    "ssm_dt": ["linear_attn.dt_bias"],
    "ssm_conv1d": ["linear_attn.conv1d.weight"],
    "ssm_norm": ["linear_attn.norm.weight"],
    "ssm_out": ["linear_attn.out_proj.weight"],
    "ffn_norm": ["post_attention_layernorm.weight"],
    "ffn_gate": ["mlp.gate_proj.weight"],
    "ffn_up": ["mlp.up_proj.weight"],
    "ffn_down": ["mlp.down_proj.weight"],
    "ffn_gate_inp": [
        "mlp.gate.weight",
        "block_sparse_moe.router.layer.weight",
        "block_sparse_moe.router.weight",
    ],
    "ffn_gate_up_exps": [
        "mlp.experts.gate_up_proj",
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.experts.gate_up_proj",
    ],
    "ffn_down_exps": [
        "mlp.experts.down_proj",
        "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.experts.down_proj",
    ],
    "ffn_gate_shexp": ["mlp.shared_expert.gate_proj.weight"],
    "ffn_up_shexp": ["mlp.shared_expert.up_proj.weight"],
    "ffn_down_shexp": ["mlp.shared_expert.down_proj.weight"],
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate.weight"],
}
# Whole names. The braces stand for the language model's prefix.
SAFETENSORS_GLOBALS = {
    "token_embd": "{}embed_tokens.weight",
    "output_norm": "{}norm.weight",
    "output": "lm_head.weight",
    "nextn.eh_proj": "mtp.fc.weight",
    "nextn.enorm": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm": "mtp.norm.weight",
}
GGUF_NAMES = {
    "ssm_a": ["ssm_a"],
    "ssm_dt": ["ssm_dt.bias"],
    "ffn_norm": ["ffn_norm.weight", "post_attention_norm.weight"],
}
PREFIXES = ("model.", "model.language_model.", "language_model.model.", "")
NOT_PART_OF_THE_TEXT_MODEL = re.compile(r"(model\.)?(visual|vision_tower|mtp)\.|.*\.inv_freq$")


@dataclass(frozen=True)
class Place:
    """A layer's position. The multi-token predictor's is one past the last layer's."""

    index: int
    predictor: bool = False


class WeightLoader:
    """Hands out tensors with their shapes checked, and remembers which were never asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.is_gguf = checkpoint.is_gguf
        self._checkpoint = checkpoint
        self._unused = {*checkpoint.tensors, *checkpoint.unreadable}
        embedding = SAFETENSORS_GLOBALS["token_embd"]
        self._prefix = next((p for p in PREFIXES if self._exists(embedding.format(p))), "model.")

    def has(self, role: str, place: Place | None = None) -> bool:
        return any(map(self._exists, self._names(role, place)))

    def take(self, role: str, place: Place | None, *shape: int | None) -> Tensor:
        """None in the shape allows any size. Axes of length one may come and go."""
        return self._take(self._names(role, place), shape)

    def plain(self, role: str, place: Place | None, *shape: int | None) -> Tensor:
        """A tensor that is not read by a matrix kernel, and so cannot have separate scales."""
        tensor = self.take(role, place, *shape)
        if tensor.scales or tensor.factor:
            raise self._unreadable(tensor.name, f"is {tensor.quant_type.name} but not a projection")
        return tensor

    def matrices(
        self, rows: dict[str, int], place: Place, columns: int, fused: str
    ) -> list[Tensor]:
        """Matrices with one input, which a GGUF may hold one after another as `fused`."""
        if not (self.is_gguf and self.has(fused, place)):
            return [self.take(role, place, count, columns) for role, count in rows.items()]
        whole = self.take(fused, place, sum(rows.values()), columns)
        counts = list(rows.values())
        return [row_range(whole, sum(counts[:i]), count) for i, count in enumerate(counts)]

    def experts(self, place: Place, count: int, hidden: int) -> ExpertSet:
        if not self.is_gguf and not self.has("ffn_down_exps", place):
            return self._separate_experts(place, count, hidden)
        down = self.take("ffn_down_exps", place, count, hidden, None)
        width = down.shape[2]
        if self.has("ffn_gate_up_exps", place) or not self.is_gguf:
            both = self.take("ffn_gate_up_exps", place, count, 2 * width, hidden)
            gate, up = Stack(both, range(width)), Stack(both, range(width, 2 * width))
        else:
            gate = Stack(self.take("ffn_gate_exps", place, count, width, hidden))
            up = Stack(self.take("ffn_up_exps", place, count, width, hidden))
        return ExpertSet(gate, up, Stack(down))

    def ignore_layers_from(self, first: int) -> None:
        """GGUF numbers the multi-token predictor's blocks on from the model's own."""
        for name in list(self._unused):
            if (block := re.match(r"blk\.([0-9]{1,9})\.", name)) and int(block[1]) >= first:
                self._unused.remove(name)

    def refuse_leftovers(self) -> None:
        """A tensor that nothing took, such as a bias, would have changed the results."""
        left = [name for name in self._unused if not NOT_PART_OF_THE_TEXT_MODEL.match(name)]
        if left:
            raise ModelError(
                f"{self._checkpoint.name} has tensors that are not supported in this architecture "
                f"({len(left)}, starting with {shown(min(left))}), and it would give wrong answers "
                "without them. Use a release of the model that has none."
            )

    def _separate_experts(self, place: Place, count: int, hidden: int) -> ExpertSet:
        owners = [self._layer_prefix(place) + name for name in ("mlp", "block_sparse_moe")]

        def take_all(matrix: str, *shape: int | None) -> list[Tensor]:
            tensors = [
                self._take([f"{owner}.experts.{expert}.{matrix}.weight" for owner in owners], shape)
                for expert in range(count)
            ]
            for tensor in tensors:
                if _format_of(tensor) != _format_of(tensors[0]):
                    raise self._unreadable(tensor.name, "is stored unlike its layer's first expert")
            return tensors

        down = take_all("down_proj", hidden, None)
        width = down[0].shape[1]
        return ExpertSet(
            take_all("gate_proj", width, hidden), take_all("up_proj", width, hidden), down
        )

    def _take(self, names: list[str], shape: Sequence[int | None]) -> Tensor:
        name = next(filter(self._exists, names), None)
        if name is None:
            raise ModelError(
                f"{self._checkpoint.name} lacks the tensor {names[0]}. "
                "Check that it is a whole language model, or download it again."
            )
        if name in self._checkpoint.unreadable:
            raise self._unreadable(name, self._checkpoint.unreadable[name])
        self._unused.discard(name)
        tensor = self._checkpoint.tensors[name]
        if _fits(tensor.shape, shape):
            return tensor
        wanted = tuple(size or 0 for size in shape)
        same_weights = _squeezed(tensor.shape) == _squeezed(wanted) and all(wanted)
        if same_weights and tensor.shape[-1] == wanted[-1] and not tensor.scales:
            return replace(tensor, shape=wanted)
        raise ModelError(
            f"{name} in {tensor.data.path} has the shape {list(tensor.shape)}, where the model's "
            f"settings call for [{', '.join(str(size or 'any') for size in shape)}]. "
            "Download or convert the model again."
        )

    def _unreadable(self, name: str, reason: str) -> ModelError:
        return ModelError(
            f"The tensor {name} of {self._checkpoint.name} {reason}. "
            "Use another quantisation of the model."
        )

    def _exists(self, name: str) -> bool:
        return name in self._checkpoint.tensors or name in self._checkpoint.unreadable

    def _names(self, role: str, place: Place | None) -> list[str]:
        if self.is_gguf:
            prefix = f"blk.{place.index}." if place else ""
            return [prefix + name for name in GGUF_NAMES.get(role, [f"{role}.weight"])]
        if role in SAFETENSORS_GLOBALS:
            return [SAFETENSORS_GLOBALS[role].format(self._prefix)]
        if place is None:
            return []
        return [self._layer_prefix(place) + name for name in SAFETENSORS_NAMES.get(role, [])]

    def _layer_prefix(self, place: Place) -> str:
        return "mtp.layers.0." if place.predictor else f"{self._prefix}layers.{place.index}."


def _fits(actual: tuple[int, ...], wanted: Sequence[int | None]) -> bool:
    return len(actual) == len(wanted) and all(
        size > 0 and expected in (None, size) for size, expected in zip(actual, wanted, strict=True)
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _format_of(tensor: Tensor) -> tuple[object, ...]:
    scales = tensor.scales
    layout = scales and (scales.quant_type, scales.tile_rows, scales.tile_columns)
    return tensor.shape, tensor.quant_type, layout, tensor.factor is None
