"""Qwen3.8-Flash-Next as in ISTA-DASLab's Q2_0 file.

That file chooses a type for each dense matrix. Here each role has one of its common types, and
together they take as many bytes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.synthetic.files import Gguf
from benchmarks.synthetic.qwen import VOCAB, Shape, mixer, routed_experts
from benchmarks.synthetic.tensors import Q2_0, Tensor, floats, in_layer, linear, random_blocks
from benchmarks.synthetic.walk import Walk

LAYERS, HIDDEN, FFN, STREAMS, RANK = 48, 2560, 640, 4, 320
WIDTH = STREAMS * HIDDEN
INDEX_HEADS, INDEX_DIM = 4, 128
SHAPE = Shape(
    "Qwen3.8-Flash-Next",
    LAYERS,
    HIDDEN,
    heads=24,
    kv_heads=2,
    value_heads=48,
    ffn=FFN,
    experts=512,
    top_k=10,
)
WALK = Walk(VOCAB, HIDDEN)
MIXER_TYPES = {
    "attn_qkv": Type.IQ4_XS, "attn_gate": Type.Q3_K, "ssm_out": Type.Q4_K,
    "attn_q": Type.Q3_K, "attn_k": Type.Q5_K, "attn_v": Type.Q6_K, "attn_output": Type.IQ4_XS,
}  # fmt: skip
NGRAM_TABLE = "per_layer_token_embd.weight"
NGRAM_LAYER, NGRAM_HEADS, NGRAM_ROWS, NGRAM_WIDTH, NGRAM_PIECES = 1, 16, 320_001_536, 160, 128
NGRAM_HEAD_ROWS = 20_000_003


def model(layers: int) -> Gguf:
    shape = replace(SHAPE, layers=layers)
    keys = shape.keys() | {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": RANK,
        "attention.indexer.head_count": INDEX_HEADS,
        "attention.indexer.key_length": INDEX_DIM,
        "attention.indexer.top_k": 2048,
        "attention.compress_ratios": [4 * shape.is_attention(layer) for layer in range(layers)],
    }
    tensors = [WALK.embedding(Type.Q3_K), WALK.head(Type.Q5_K), *streams_reader("output_hc")]
    for layer in range(layers):
        tensors += in_layer(layer, layer_tensors(shape, layer))
    if layers > NGRAM_LAYER:
        keys |= {
            "ple.layers": [NGRAM_LAYER],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": NGRAM_HEADS // 2,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 248044,
            "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071]),
            "ple.head_offsets": NGRAM_HEAD_ROWS * np.arange(NGRAM_HEADS),
            "ple.head_vocab_sizes": np.full(NGRAM_HEADS, NGRAM_HEAD_ROWS),
            "embedding_length_per_layer_input": NGRAM_WIDTH,
        }
        piece = partial(random_blocks, (NGRAM_ROWS // NGRAM_PIECES, NGRAM_WIDTH), Type.IQ4_NL, 1.0)
        tensors += [
            Tensor(NGRAM_TABLE, (NGRAM_ROWS, NGRAM_WIDTH), Type.IQ4_NL, piece, NGRAM_PIECES)
        ]
    return Gguf(shape.name, "qwen4exp", keys, VOCAB, tensors)


def streams_reader(name: str) -> Iterator[Tensor]:
    """The gates stay near a half, which the norm makes up for."""
    yield floats(f"{name}_norm.weight", WIDTH, mean=2)
    yield linear(f"{name}_down.weight", RANK, WIDTH, type_=Type.BF16)
    yield linear(f"{name}_up.weight", WIDTH, RANK, type_=Type.BF16, gain=0.3)


def layer_tensors(shape: Shape, layer: int) -> Iterator[Tensor]:
    for name in "hc_attn", "hc_ffn":
        yield from streams_reader(name)
        yield linear(f"{name}_inject.weight", STREAMS, WIDTH, type_=Type.BF16)
    yield from mixer(shape, layer, MIXER_TYPES.__getitem__, gates_type=Type.BF16)
    if shape.is_attention(layer):
        for name, heads in ("q", INDEX_HEADS), ("k", 1):
            yield linear(f"indexer.{name}_proj.weight", heads * INDEX_DIM, HIDDEN, type_=Type.BF16)
            yield floats(f"indexer.{name}_norm.weight", INDEX_DIM, mean=1)
    if layer == NGRAM_LAYER:
        yield linear("ple_key.weight", WIDTH, HIDDEN, type_=Q2_0)
        yield linear("ple_value.weight", HIDDEN, HIDDEN, type_=Type.BF16, gain=0.05)
        for name in "key", "query", "conv":
            yield floats(f"ple_norm_{name}.weight", WIDTH, mean=1)
        yield floats("ple_conv1d.weight", WIDTH, 4, type_=Type.F16)
    yield WALK.router(layer, shape.experts, Type.BF16)
    yield from routed_experts(shape, Q2_0, Q2_0, gain=0.15)
    yield floats("ffn_gate_inp_shexp.weight", HIDDEN, std=0.005, type_=Type.BF16)
    yield linear("ffn_gate_shexp.weight", FFN, HIDDEN, type_=Type.Q3_K)
    yield linear("ffn_up_shexp.weight", FFN, HIDDEN, type_=Type.Q3_K)
    gains = WALK.output_gains(layer, 3.3, 0.05)
    yield linear("ffn_down_shexp.weight", HIDDEN, FFN, type_=Q2_0, gain=gains)
