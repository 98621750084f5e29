"""gpt-oss-120b as in ggml-org's MXFP4 file."""

from collections.abc import Iterator

from gguf import GGMLQuantizationType as Type

from benchmarks.synthetic.files import Gguf
from benchmarks.synthetic.tensors import Tensor, floats, in_layer, linear
from benchmarks.synthetic.walk import Walk

LAYERS, HIDDEN, VOCAB, EXPERTS, FFN = 36, 2880, 201088, 128, 2880
HEADS, KV_HEADS, HEAD_DIM = 64, 8, 64
WALK = Walk(VOCAB, HIDDEN)


def model(layers: int) -> Gguf:
    keys = {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": HIDDEN,
        "feed_forward_length": FFN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "expert_count": EXPERTS,
        "expert_used_count": 4,
        "expert_feed_forward_length": FFN,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    tensors = [
        WALK.embedding(Type.Q8_0),
        WALK.head(Type.Q8_0),
        floats("output_norm.weight", HIDDEN, mean=1),
    ]
    for layer in range(layers):
        tensors += in_layer(layer, layer_tensors(layer))
    return Gguf("gpt-oss-120b", "gpt-oss", keys, VOCAB, tensors)


def layer_tensors(layer: int) -> Iterator[Tensor]:
    yield floats("attn_norm.weight", HIDDEN, mean=1)
    for name, heads in ("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS):
        yield linear(f"attn_{name}.weight", heads * HEAD_DIM, HIDDEN)
        yield floats(f"attn_{name}.bias", heads * HEAD_DIM)
    yield floats("attn_sinks.weight", HEADS, std=1)
    yield linear("attn_output.weight", HIDDEN, HEADS * HEAD_DIM, gain=0.04)
    yield floats("attn_output.bias", HIDDEN, std=0.005)
    yield floats("post_attention_norm.weight", HIDDEN, mean=1)
    yield WALK.router(layer, EXPERTS)
    yield floats("ffn_gate_inp.bias", EXPERTS)
    for name in "gate", "up":
        yield linear(f"ffn_{name}_exps.weight", EXPERTS, FFN, HIDDEN, type_=Type.MXFP4)
        yield floats(f"ffn_{name}_exps.bias", EXPERTS, FFN)
    gains = WALK.output_gains(layer, 2.4, 0.075)
    yield linear("ffn_down_exps.weight", EXPERTS, HIDDEN, FFN, type_=Type.MXFP4, gain=gains)
    yield floats("ffn_down_exps.bias", EXPERTS, HIDDEN)
