"""Qwen3.6-27B in Q4_K, and Qwen3.8-2.4T-A95B in UD-Q1_0. Neither has the walk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gguf import GGMLQuantizationType as Type

from benchmarks.synthetic.files import Gguf
from benchmarks.synthetic.qwen import QWEN_27B, VOCAB, Shape, mixer, routed_experts
from benchmarks.synthetic.tensors import IQ1_XXXS, Tensor, floats, in_layer, linear

QWEN_2T = Shape(
    "Qwen3.8-2.4T-A95B",
    92,
    8192,
    heads=64,
    kv_heads=4,
    value_heads=128,
    ffn=2048,
    experts=512,
    top_k=10,
)


@dataclass(frozen=True)
class Recipe:
    """`sensitive` is the type of the delta rule's output and of the dense down projections."""

    shape: Shape
    dense: int
    sensitive: int

    def model(self, layers: int, mtp: bool) -> Gguf:
        shape = replace(self.shape, layers=layers, mtp=mtp)
        hidden = shape.hidden
        tensors = [
            linear("token_embd.weight", VOCAB, hidden, type_=Type.Q4_K, gain=hidden**0.5),
            linear("output.weight", VOCAB, hidden, type_=Type.Q4_K, gain=2),
            floats("output_norm.weight", hidden, mean=1),
        ]
        for layer in range(layers + mtp):
            tensors += in_layer(layer, self._layer_tensors(shape, layer))
        return shape.gguf(tensors)

    def _type_of(self, name: str) -> int:
        return self.sensitive if name == "ssm_out" else self.dense

    def _layer_tensors(self, shape: Shape, layer: int) -> Iterator[Tensor]:
        hidden, ffn, gain = shape.hidden, shape.ffn, shape.output_gain
        yield floats("attn_norm.weight", hidden, mean=1)
        yield from mixer(shape, layer, self._type_of, 2 * gain, gain / 2)
        yield floats("post_attention_norm.weight", hidden, mean=1)
        suffix = "_shexp" if shape.experts else ""
        yield linear(f"ffn_gate{suffix}.weight", ffn, hidden, type_=self.dense)
        yield linear(f"ffn_up{suffix}.weight", ffn, hidden, type_=self.dense)
        yield linear(f"ffn_down{suffix}.weight", hidden, ffn, type_=self.sensitive, gain=gain / 2)
        if shape.experts:
            type_ = IQ1_XXXS if layer < shape.layers else Type.Q2_K
            yield floats("ffn_gate_inp_shexp.weight", hidden, std=hidden**-0.5)
            yield floats("ffn_gate_inp.weight", shape.experts, hidden, std=2 * hidden**-0.5)
            yield from routed_experts(shape, type_, type_, gain)
        if layer == shape.layers:
            yield linear("nextn.eh_proj.weight", hidden, 2 * hidden)
            for norm in "enorm", "hnorm", "shared_head_norm":
                yield floats(f"nextn.{norm}.weight", hidden, mean=1)


DENSE = Recipe(QWEN_27B, Type.Q4_K, Type.Q4_K)
LARGEST = Recipe(QWEN_2T, Type.Q5_K, Type.Q6_K)
