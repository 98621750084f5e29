"""nvidia/Qwen3.6-27B-NVFP4 as a safetensors folder, without the walk or the vision tower.

Attention and delta-rule projections are per-tensor FP8, the MLPs and the head are ModelOpt NVFP4,
and the rest is BF16, the MTP block included. The real one also asks for an FP8 KV cache; this one
does not, so that every engine keeps 16 bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.synthetic.qwen import DELTA_DIM, HEAD_DIM, KEY_HEADS, QWEN_27B, TAPS, VOCAB, Shape
from benchmarks.synthetic.safetensors_folder import Entry, Safetensors
from benchmarks.synthetic.tensors import Rng, normal, random_blocks, random_bytes

PREFIX = "model.language_model"


def model(layers: int) -> Safetensors:
    shape = replace(QWEN_27B, layers=layers)
    entries = list(model_entries(shape))
    return Safetensors(config(shape, entries), VOCAB, entries)


def masked_bytes(name: str, dtype: str, shape: tuple[int, int], keep: int, add: int) -> Entry:
    def make(rng: Rng) -> np.ndarray:
        data = random_bytes(rng, shape[0] * shape[1])
        data &= keep
        data |= add
        return data

    return Entry(name, shape, Type.I8, make, dtype=dtype)


def scalar(name: str, value: float) -> Entry:
    return Entry(name, (), Type.F32, lambda rng: np.float32([value]), dtype="F32")


def small(name: str, *shape: int, mean: float = 0.0, std: float = 0.02) -> Entry:
    def make(rng: Rng) -> np.ndarray:
        return ((mean + std * normal(rng, *shape)).view(np.uint32) >> 16).astype(np.uint16)

    return Entry(name, shape, Type.BF16, make, dtype="BF16")


def bf16(module: str, rows: int, columns: int, gain: float = 1.0) -> Iterator[Entry]:
    make = partial(random_blocks, (rows, columns), Type.BF16, gain / columns**0.5)
    yield Entry(f"{module}.weight", (rows, columns), Type.BF16, make, dtype="BF16")


def fp8(module: str, rows: int, columns: int, gain: float = 1.0) -> Iterator[Entry]:
    # Even exponents only, which rules out NaN. Such codes have a deviation of 69.
    yield masked_bytes(f"{module}.weight", "F8_E4M3", (rows, columns), keep=0xF7, add=0)
    yield scalar(f"{module}.weight_scale", gain / columns**0.5 / 69)
    yield scalar(f"{module}.input_scale", 1)


def nvfp4(module: str, rows: int, columns: int, gain: float = 1.0) -> Iterator[Entry]:
    # Group scales from 32 to 120, which give the scaled codes a deviation of 216.
    yield masked_bytes(f"{module}.weight", "U8", (rows, columns // 2), keep=0xFF, add=0)
    yield masked_bytes(f"{module}.weight_scale", "F8_E4M3", (rows, columns // 16), 0x0F, 0x60)
    yield scalar(f"{module}.weight_scale_2", gain / columns**0.5 / 216)
    yield scalar(f"{module}.input_scale", 1)


def layer_entries(shape: Shape, layer: int) -> Iterator[Entry]:
    hidden, gain = shape.hidden, shape.output_gain
    mixing, feeding = (fp8, nvfp4) if layer < shape.layers else (bf16, bf16)
    yield small("input_layernorm.weight", hidden)
    if shape.is_attention(layer):
        queries, keys = shape.heads * HEAD_DIM, shape.kv_heads * HEAD_DIM
        yield from mixing("self_attn.q_proj", 2 * queries, hidden)
        yield from mixing("self_attn.k_proj", keys, hidden)
        yield from mixing("self_attn.v_proj", keys, hidden)
        yield from mixing("self_attn.o_proj", hidden, queries, 2 * gain)
        yield small("self_attn.q_norm.weight", HEAD_DIM)
        yield small("self_attn.k_norm.weight", HEAD_DIM)
    else:
        yield from mixing("linear_attn.in_proj_qkv", shape.channels, hidden)
        yield from mixing("linear_attn.in_proj_z", shape.values, hidden)
        yield from mixing("linear_attn.out_proj", hidden, shape.values, gain / 2)
        yield from bf16("linear_attn.in_proj_a", shape.value_heads, hidden)
        yield from bf16("linear_attn.in_proj_b", shape.value_heads, hidden)
        yield small("linear_attn.A_log", shape.value_heads, mean=-1.6, std=0.2)
        yield small("linear_attn.dt_bias", shape.value_heads, std=0.5)
        yield small("linear_attn.conv1d.weight", shape.channels, 1, TAPS, std=0.5)
        yield small("linear_attn.norm.weight", DELTA_DIM, mean=1)
    yield small("post_attention_layernorm.weight", hidden)
    yield from feeding("mlp.gate_proj", shape.ffn, hidden)
    yield from feeding("mlp.up_proj", shape.ffn, hidden)
    yield from feeding("mlp.down_proj", hidden, shape.ffn, gain / 2)


def model_entries(shape: Shape) -> Iterator[Entry]:
    yield from bf16(f"{PREFIX}.embed_tokens", VOCAB, shape.hidden, shape.hidden**0.5)
    yield from nvfp4("lm_head", VOCAB, shape.hidden, 2)
    yield from bf16("mtp.fc", shape.hidden, 2 * shape.hidden)
    for norm in f"{PREFIX}.norm", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden":
        yield small(f"{norm}.weight", shape.hidden)
    for layer in range(shape.layers + 1):
        owner = f"{PREFIX}.layers.{layer}" if layer < shape.layers else "mtp.layers.0"
        for entry in layer_entries(shape, layer):
            yield replace(entry, name=f"{owner}.{entry.name}")


def recipe(entries: Sequence[Entry]) -> dict[str, Any]:
    """vLLM takes each module's encoding from this list, where Headrace looks at its tensors."""
    algorithms = {
        "F8_E4M3": {"quant_algo": "FP8"},
        "U8": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    }
    modules = {
        entry.name.removesuffix(".weight"): algorithms[entry.dtype]
        for entry in entries
        if entry.name.endswith(".weight") and entry.dtype in algorithms
    }
    return {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": modules,
    }


def config(shape: Shape, entries: Sequence[Entry]) -> dict[str, Any]:
    text = {
        "model_type": "qwen3_5_text",
        "vocab_size": VOCAB,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.ffn,
        "num_hidden_layers": shape.layers,
        "mtp_num_hidden_layers": 1,
        "full_attention_interval": 4,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": HEAD_DIM,
        "linear_num_key_heads": KEY_HEADS,
        "linear_num_value_heads": shape.value_heads,
        "linear_key_head_dim": DELTA_DIM,
        "linear_value_head_dim": DELTA_DIM,
        "linear_conv_kernel_dim": TAPS,
        "dtype": "bfloat16",
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "eos_token_id": 248044,
    }
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text,
        "quantization_config": recipe(entries),
    }
