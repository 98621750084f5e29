"""Writing a tiny model as GGUF, with the changes that llama.cpp's converter makes."""

import re

import gguf
import numpy as np

from headrace.checkpoint.quant_types import QuantType
from support import tiny_vocabulary
from support.families import deepseek, qwen
from support.random_tensors import FLOAT_ENCODINGS, encode_floats, random_bytes
from support.tiny_weights import expert_count, head_dim, is_gemma, is_hybrid, norms_add_one

MTP_NAMES = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}
GGUF_NAMES = {"mixtral": "llama"}
KEPT_IN_F32 = ("ffn_gate_inp", "conv1d", "ssm_alpha", "ssm_beta")
FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def converted_tensors(architecture, config, weights):
    """Names come from the gguf package's tables, so they do not repeat ours."""
    if architecture in ("qwen3next", "qwen4exp"):
        own, rest = qwen.converted_apart(config, weights)
        return own | converted_tensors("qwen35moe", config, rest)
    depth = config["num_hidden_layers"]
    family = {name: family for family, name in gguf.MODEL_ARCH_NAMES.items()}[
        GGUF_NAMES.get(architecture, architecture)
    ]
    names = gguf.get_tensor_name_map(family, depth + 1)
    tensors = {}
    if deepseek.is_deepseek(config):
        tensors, weights = deepseek.converted_weights(config, weights)
    for name, values in weights.items():
        values = _converted_values(config, name, values)
        source = name.replace("mtp.layers.0", f"model.layers.{depth}")
        block = "blk." + "".join(re.findall(r"layers\.(\d+)", source))
        if name in MTP_NAMES:
            tensors[f"blk.{depth}.nextn.{MTP_NAMES[name]}.weight"] = values
        elif name.endswith(("gate_up_proj", "input_linear.weight")):
            gate, up = np.split(values, 2, axis=1)
            tensors |= {f"{block}.ffn_gate_exps.weight": gate, f"{block}.ffn_up_exps.weight": up}
        elif name.endswith(("experts.down_proj", "output_linear.weight")):
            tensors[f"{block}.ffn_down_exps.weight"] = values
        elif name.endswith("dt_bias"):
            tensors[f"{block}.ssm_dt.bias"] = values
        else:
            tensors[names.get_name(source, try_suffixes=(".weight", ".bias"))] = values
    if (scaling := config.get("rope_scaling") or {}).get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(config, scaling)
    return tensors


def _converted_values(config, name, values):
    if config["model_type"] in ("llama", "mixtral", "granitemoe") and re.search(r"[qk]_proj", name):
        halves = values.reshape(-1, 2, head_dim(config) // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)
    if "linear_attn" in name:
        return _tiled(config, name, values)
    if norms_add_one(config) and "norm" in name:
        return values + 1
    return values.reshape(-1) if "shared_expert_gate" in name else values


def _tiled(config, name, values):
    """Put value heads in the order in which head j reads key head j mod key_heads."""
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    head_order = np.arange(heads).reshape(config["linear_num_key_heads"], -1).T.reshape(-1)
    order = np.arange(heads * size).reshape(heads, size)[head_order].reshape(-1)
    if "in_proj_qkv" in name or "conv1d" in name:
        queries_and_keys, rest = np.split(values.squeeze(), [-heads * size])
        return np.concatenate([queries_and_keys, rest[order]])
    if "in_proj_z" in name:
        return values[order]
    if "out_proj" in name:
        return values[:, order]
    if "A_log" in name:
        return -np.exp(values[head_order])
    return values if "norm" in name else values[head_order]


def _llama3_divisors(config, scaling):
    size, factor = head_dim(config), scaling["factor"]
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = scaling["original_max_position_embeddings"] / wavelengths
    bounds = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return 1 / np.interp(turns, bounds, (1 / factor, 1))


def fuse(tensors):
    """The merged tensors that newer converters can write."""
    tensors = dict(tensors)
    for block in {name.split(".")[1] for name in tensors if name.startswith("blk.")}:
        for whole, parts in FUSIONS.items():
            for kind, axis in ("weight", -2), ("bias", -1):
                names = [f"blk.{block}.{part}.{kind}" for part in parts]
                if all(name in tensors for name in names):
                    pieces = [tensors.pop(name) for name in names]
                    tensors[f"blk.{block}.{whole}.{kind}"] = np.concatenate(pieces, axis=axis)
    return tensors


def add_settings(writer, config):
    predictors = config.get("mtp_num_hidden_layers", 0)
    writer.add_block_count(config["num_hidden_layers"] + predictors)
    if predictors:
        writer.add_nextn_predict_layers(predictors)
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    writer.add_rope_dimension_count(int(head_dim(config) * config.get("partial_rotary_factor", 1)))
    if expert_count(config):
        writer.add_expert_count(expert_count(config))
    if is_hybrid(config):
        pairs = head_dim(config) // 8
        writer.add_rope_dimension_sections([pairs - pairs // 3 * 2, pairs // 3, pairs // 3, 0])
        writer.add_ssm_inner_size(
            config["linear_num_value_heads"] * config["linear_value_head_dim"]
        )
    if qwen.is_qwen4(config):
        qwen.add_settings(writer, config)
    if is_gemma(config):
        writer.add_sliding_window(config["sliding_window"])
        writer.add_sliding_window_pattern(config["sliding_window_pattern"])
        writer.add_rope_freq_base_swa(config["rope_local_base_freq"])
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config["rope_scaling"]["factor"])
    for name, add in {
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "linear_conv_kernel_dim": writer.add_ssm_conv_kernel,
        "linear_key_head_dim": writer.add_ssm_state_size,
        "linear_num_key_heads": writer.add_ssm_group_count,
        "linear_num_value_heads": writer.add_ssm_time_step_rank,
        "full_attention_interval": writer.add_full_attention_interval,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }.items():
        if name in config:
            add(config[name])
    if deepseek.is_deepseek(config):
        deepseek.add_settings(writer, config)


def write_gguf(
    path,
    architecture,
    config,
    tensors,
    quant_type=QuantType.F32,
    shards=1,
    edit=None,
    settings=add_settings,
    exceptions=None,
):
    """Return the first file. A float encoding keeps the values; any other redraws the matrices.

    As in the largest published models, the first of several shards holds no tensors.
    `edit(writer)` may add keys or tensors. `exceptions` gives some tensors another encoding.
    """
    per_shard = -(-len(tensors) // (shards - 1)) if shards > 1 else 0
    writer = gguf.GGUFWriter(
        path,
        GGUF_NAMES.get(architecture, architecture),
        split_max_tensors=per_shard,
        small_first_shard=shards > 1,
    )
    settings(writer, config)
    tiny_vocabulary.add_to_gguf(writer, config)
    rng = np.random.default_rng(len(tensors))
    for name, values in tensors.items():
        is_matrix = values.ndim > 1 and not any(part in name for part in KEPT_IN_F32)
        stored = (exceptions or {}).get(name, quant_type) if is_matrix else QuantType.F32
        if stored in FLOAT_ENCODINGS:
            data = encode_floats(values, stored)
        else:
            assert values.shape[-1] % stored.block_weights == 0, f"{name} needs whole blocks"
            data = random_bytes(values.shape, stored, values.std(), rng)
        # As int8, the writer takes the shape and type on trust, type 66 included.
        writer.add_tensor(name, data.view(np.int8), values.shape, stored.code)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
