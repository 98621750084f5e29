"""Gemma 4 26B-A4B as llama-quantize writes it in Q4_K_M.

The head is the embedding itself. So an embedding also holds the identity of the id before it,
in the only dimensions that the final norm passes, and the last MLP writes the token's own there.
"""

from collections.abc import Iterator

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.synthetic.files import Gguf
from benchmarks.synthetic.quantise import quantise
from benchmarks.synthetic.tensors import Rng, Tensor, floats, in_layer, linear, normal, rng_for
from benchmarks.synthetic.walk import IDENTITY, Walk

LAYERS, HIDDEN, VOCAB, FFN, EXPERTS, EXPERT_FFN = 30, 2816, 262144, 2112, 128, 704
HEADS, SLIDING_KV_HEADS, SLIDING_DIM, GLOBAL_KV_HEADS, GLOBAL_DIM = 16, 8, 256, 2, 512
SLIDING_LAYERS = 25  # only these have a matrix for values
WALK = Walk(VOCAB, HIDDEN)
PREDECESSOR = slice(HIDDEN - (IDENTITY.stop - IDENTITY.start), HIDDEN)
PREDECESSOR_GAIN, LOGIT_GAIN = 0.25, 15


def model(layers: int) -> Gguf:
    slides = [layer % 6 != 5 and layer != layers - 1 for layer in range(layers)]
    keys = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": HIDDEN,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": FFN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": [SLIDING_KV_HEADS if s else GLOBAL_KV_HEADS for s in slides],
        "attention.key_length": GLOBAL_DIM,
        "attention.value_length": GLOBAL_DIM,
        "attention.key_length_swa": SLIDING_DIM,
        "attention.value_length_swa": SLIDING_DIM,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": 0,
        "expert_count": EXPERTS,
        "expert_used_count": 8,
        "expert_feed_forward_length": EXPERT_FFN,
        "final_logit_softcapping": 30.0,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": GLOBAL_DIM,
        "rope.dimension_count_swa": SLIDING_DIM,
    }
    tensors = [
        Tensor("token_embd.weight", (VOCAB, HIDDEN), Type.Q6_K, embedding),
        floats("output_norm.weight", HIDDEN, mean=only(PREDECESSOR, LOGIT_GAIN)),
        floats("rope_freqs.weight", 256, mean=np.float32([1] * 64 + [1e30] * 192), std=0),
    ]
    for layer in range(layers):
        values_type = Type.Q6_K if gets_more_bits(layer - layer // 6, SLIDING_LAYERS) else Type.Q4_K
        tensors += in_layer(layer, attention(slides[layer], values_type))
        tensors += in_layer(layer, feed_forward(layer, is_last=layer == layers - 1))
    return Gguf("Gemma 4 26B-A4B", "gemma4", keys, VOCAB, tensors)


def only(dimensions: slice, value: float) -> np.ndarray:
    weights = np.zeros(HIDDEN, np.float32)
    weights[dimensions] = value
    return weights


def embedding(rng: Rng) -> np.ndarray:
    rows, std = WALK.states(rng), HIDDEN**-0.5
    rows[:, PREDECESSOR] = PREDECESSOR_GAIN * np.roll(rows[:, IDENTITY], 1, axis=0)
    return WALK.table(rows, std, Type.Q6_K, PREDECESSOR_GAIN * std, rng)


def gets_more_bits(index: int, count: int) -> bool:
    """Q4_K_M's rule: the first and last eighths, and every third in between."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def attention(slides: bool, values_type: int) -> Iterator[Tensor]:
    kv_heads, dim = (SLIDING_KV_HEADS, SLIDING_DIM) if slides else (GLOBAL_KV_HEADS, GLOBAL_DIM)
    yield floats("attn_norm.weight", HIDDEN, mean=1)
    yield linear("attn_q.weight", HEADS * dim, HIDDEN, type_=Type.Q4_K)
    yield linear("attn_k.weight", kv_heads * dim, HIDDEN, type_=Type.Q4_K)
    if slides:
        yield linear("attn_v.weight", kv_heads * dim, HIDDEN, type_=values_type)
    yield floats("attn_q_norm.weight", dim, mean=1)
    yield floats("attn_k_norm.weight", dim, mean=dim**-0.5, std=0)  # nothing else scales scores
    yield linear("attn_output.weight", HIDDEN, HEADS * dim, type_=Type.Q4_K)
    yield floats("post_attention_norm.weight", HIDDEN, mean=0.02, std=0)


def last_up() -> np.ndarray:
    return normal(rng_for("last up"), FFN, HIDDEN) / HIDDEN**0.5


def last_down() -> np.ndarray:
    """Gates are positive on average, so the transpose of the up projection roughly undoes it."""
    weights = np.zeros((HIDDEN, FFN), np.float32)
    weights[PREDECESSOR] = last_up()[:, IDENTITY].T
    return weights


def chosen(name: str, weights: np.ndarray, type_: int) -> Tensor:
    return Tensor(name, weights.shape, type_, lambda rng: quantise(weights, type_, HIDDEN**-0.5))


def feed_forward(layer: int, is_last: bool) -> Iterator[Tensor]:
    # Rows of 2,112 and 704 fit no K-quant's block.
    down_type = Type.Q8_0 if is_last or gets_more_bits(layer, LAYERS) else Type.Q5_0
    yield floats("ffn_norm.weight", HIDDEN, mean=only(IDENTITY, 2) if is_last else 1)
    yield linear("ffn_gate.weight", FFN, HIDDEN, type_=Type.Q4_K)
    if is_last:
        yield chosen("ffn_up.weight", last_up(), Type.Q4_K)
        yield chosen("ffn_down.weight", last_down(), down_type)
    else:
        yield linear("ffn_up.weight", FFN, HIDDEN, type_=Type.Q4_K)
        yield linear("ffn_down.weight", HIDDEN, FFN, type_=down_type)
    yield floats("post_ffw_norm_1.weight", HIDDEN, mean=1)
    yield floats("ffn_gate_inp.scale", HIDDEN, mean=HIDDEN**0.5)
    yield WALK.router(layer, EXPERTS)
    yield floats("pre_ffw_norm_2.weight", HIDDEN, mean=1)
    yield linear("ffn_gate_up_exps.weight", EXPERTS, 2 * EXPERT_FFN, HIDDEN, type_=Type.Q4_K)
    yield linear("ffn_down_exps.weight", EXPERTS, HIDDEN, EXPERT_FFN, type_=down_type)
    yield floats("ffn_down_exps.scale", EXPERTS, mean=1)
    yield floats("post_ffw_norm_2.weight", HIDDEN, mean=0.3)
    gains = 1 if is_last else WALK.output_gains(layer, 1, 0.035)[:, 0]
    yield floats("post_ffw_norm.weight", HIDDEN, mean=gains, std=0)
    yield floats("layer_output_scale.weight", 1, mean=1, std=0)
