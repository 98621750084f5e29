"""What the models of the Qwen3.5 family share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gguf import GGMLQuantizationType as Type

from benchmarks.synthetic.files import Gguf
from benchmarks.synthetic.tensors import Tensor, floats, linear

VOCAB, HEAD_DIM, KEY_HEADS, DELTA_DIM, TAPS = 248320, 256, 16, 128, 4


@dataclass(frozen=True)
class Shape:
    """`ffn` is the width of the dense MLP, or of each expert."""

    name: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    value_heads: int
    ffn: int
    experts: int = 0
    top_k: int = 0
    mtp: bool = False

    @property
    def values(self) -> int:
        return self.value_heads * DELTA_DIM

    @property
    def channels(self) -> int:
        return 2 * KEY_HEADS * DELTA_DIM + self.values

    @property
    def output_gain(self) -> float:
        """All the blocks together add about as much to the residual stream at any depth."""
        return self.layers**-0.5

    def is_attention(self, layer: int) -> bool:
        return layer % 4 == 3 or layer == self.layers

    def keys(self) -> dict[str, Any]:
        moe = {
            "expert_count": self.experts,
            "expert_used_count": self.top_k,
            "expert_feed_forward_length": self.ffn,
            "expert_shared_feed_forward_length": self.ffn,
        }
        return {
            "block_count": self.layers + self.mtp,
            **({"nextn_predict_layers": 1} if self.mtp else {}),
            "context_length": 262144,
            "embedding_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": HEAD_DIM,
            "attention.value_length": HEAD_DIM,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": 1e7,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            **(moe if self.experts else {"feed_forward_length": self.ffn}),
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": DELTA_DIM,
            "ssm.group_count": KEY_HEADS,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.values,
            "full_attention_interval": 4,
        }

    def gguf(self, tensors: list[Tensor]) -> Gguf:
        return Gguf(
            self.name, "qwen35moe" if self.experts else "qwen35", self.keys(), VOCAB, tensors
        )


QWEN_27B = Shape("Qwen3.6-27B", 64, 5120, heads=24, kv_heads=4, value_heads=48, ffn=17408)


def mixer(
    shape: Shape,
    layer: int,
    type_of: Callable[[str], int],
    attention_gain: float = 0.1,
    delta_gain: float = 0.04,
    gates_type: int = Type.F32,
) -> Iterator[Tensor]:
    """Attention or the delta rule. The default gains barely disturb the walk."""

    def matrix(name: str, rows: int, columns: int = shape.hidden, gain: float = 1.0) -> Tensor:
        return linear(f"{name}.weight", rows, columns, type_=type_of(name), gain=gain)

    if shape.is_attention(layer):
        queries, keys = shape.heads * HEAD_DIM, shape.kv_heads * HEAD_DIM
        yield matrix("attn_q", 2 * queries)
        yield matrix("attn_k", keys)
        yield matrix("attn_v", keys)
        yield floats("attn_q_norm.weight", HEAD_DIM, mean=1)
        yield floats("attn_k_norm.weight", HEAD_DIM, mean=1)
        yield matrix("attn_output", shape.hidden, queries, attention_gain)
    else:
        yield matrix("attn_qkv", shape.channels)
        yield matrix("attn_gate", shape.values)
        yield floats("ssm_alpha.weight", shape.value_heads, shape.hidden, type_=gates_type)
        yield floats("ssm_beta.weight", shape.value_heads, shape.hidden, type_=gates_type)
        yield floats("ssm_a", shape.value_heads, mean=-0.2, std=0.04)
        yield floats("ssm_dt.bias", shape.value_heads, std=0.5)
        yield floats("ssm_conv1d.weight", shape.channels, TAPS, std=0.5)
        yield floats("ssm_norm.weight", DELTA_DIM, mean=1)
        yield matrix("ssm_out", shape.hidden, shape.values, delta_gain)


def routed_experts(shape: Shape, up_type: int, down_type: int, gain: float) -> Iterator[Tensor]:
    experts, ffn, hidden = shape.experts, shape.ffn, shape.hidden
    yield linear("ffn_gate_exps.weight", experts, ffn, hidden, type_=up_type)
    yield linear("ffn_up_exps.weight", experts, ffn, hidden, type_=up_type)
    yield linear("ffn_down_exps.weight", experts, hidden, ffn, type_=down_type, gain=gain)
