"""Qwen3.6-35B-A3B in UD-Q4_K_XL. Speeds are compared on it, so its default bytes never change."""

from collections.abc import Iterator
from dataclasses import replace

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.synthetic.files import Gguf
from benchmarks.synthetic.qwen import VOCAB, Shape, mixer, routed_experts
from benchmarks.synthetic.tensors import Rng, Tensor, floats, in_layer, linear, normal
from benchmarks.synthetic.walk import IDENTITY, ROUTING, SURE_HEAD, Walk

LAYERS, HIDDEN, FFN = 40, 2048, 512
SHAPE = Shape(
    "Qwen3.6-35B-A3B",
    LAYERS,
    HIDDEN,
    heads=16,
    kv_heads=2,
    value_heads=32,
    ffn=FFN,
    experts=256,
    top_k=8,
)
WALK = Walk(VOCAB, HIDDEN)
HEAD_STD = 0.015
# These set the drafts' acceptance to the real head's: 0.85 for the first, and 0.8 after it.
MTP_IDENTITY_GAIN, MTP_NOISE_GAIN = 0.254, 0.318
MTP_LOGIT_GAIN = 8  # so that a draft is about as sure of itself as it should be


def model(layers: int, mtp: bool) -> Gguf:
    """With the MTP block the logits are sharper too, so that a sampled reply follows the walk."""
    shape = replace(SHAPE, layers=layers, mtp=mtp)
    tensors = [
        WALK.embedding(Type.Q8_0),
        WALK.head(Type.Q8_0, HEAD_STD),
        floats("output_norm.weight", HIDDEN, mean=SURE_HEAD / HEAD_STD if mtp else 1),
    ]
    for layer in range(layers + mtp):
        tensors += in_layer(layer, layer_tensors(shape, layer))
    return shape.gguf(tensors)


def layer_tensors(shape: Shape, layer: int) -> Iterator[Tensor]:
    def shared_down(rng: Rng) -> np.ndarray:
        weights = normal(rng, HIDDEN, FFN) / FFN**0.5
        return gguf.quantize(WALK.output_gains(layer, 3.3, 0.05) * weights, Type.Q8_0)

    drafts = layer == shape.layers
    routers_type = Type.BF16 if drafts else Type.F32
    up = Type.Q5_K if layer == 1 and not drafts else Type.Q4_K
    down = Type.Q6_K if layer in (1, 34, 38, 39) and not drafts else Type.Q5_K
    yield floats("attn_norm.weight", HIDDEN, mean=1)
    yield from mixer(shape, layer, lambda name: Type.Q8_0)
    yield floats("post_attention_norm.weight", HIDDEN, mean=1)
    yield WALK.router(layer, shape.experts, routers_type)
    yield from routed_experts(shape, up, down, gain=0.15)
    yield floats("ffn_gate_inp_shexp.weight", HIDDEN, std=0.005, type_=routers_type)
    yield linear("ffn_gate_shexp.weight", FFN, HIDDEN)
    yield linear("ffn_up_shexp.weight", FFN, HIDDEN)
    yield Tensor("ffn_down_shexp.weight", (HIDDEN, FFN), Type.Q8_0, shared_down)
    if drafts:
        yield Tensor("nextn.eh_proj.weight", (HIDDEN, 2 * HIDDEN), Type.Q8_0, mtp_input)
        yield floats("nextn.enorm.weight", HIDDEN, mean=1)
        yield floats("nextn.hnorm.weight", HIDDEN, mean=1)
        yield floats("nextn.shared_head_norm.weight", HIDDEN, mean=MTP_LOGIT_GAIN)


def mtp_input(rng: Rng) -> np.ndarray:
    """Passes on the token's routing whole, and its identity so faintly that the head sometimes
    errs. The hidden state's routing adds noise, and more so when it is an earlier draft's."""
    weights = np.zeros((HIDDEN, 2 * HIDDEN), np.float32)
    np.fill_diagonal(weights[ROUTING, ROUTING], 1)
    np.fill_diagonal(weights[IDENTITY, IDENTITY], MTP_IDENTITY_GAIN)
    np.fill_diagonal(weights[IDENTITY.stop :, HIDDEN:], MTP_NOISE_GAIN)
    return gguf.quantize(weights, Type.Q8_0)
