"""Tiny models with latent attention, and what llama.cpp's converter does to them."""

import re

import gguf
import numpy as np
from support.tiny_safetensors import encoded_entries, write_folder

YARN = {
    "type": "yarn",
    "factor": 40.0,
    "original_max_position_embeddings": 128,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
V3 = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "max_position_embeddings": 5120,
    "rope_scaling": YARN,
}
WHOLE_BLOCKS = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"), 256)
# These two override V3's settings.
GLM = {
    "model_type": "glm4_moe_lite",
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": None,
    "rope_scaling": None,
    "num_nextn_predict_layers": 1,
}
V2_LITE = {
    "model_type": "deepseek_v2",
    "architectures": ["DeepseekV2ForCausalLM"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": None,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}


def is_deepseek(config):
    return "kv_lora_rank" in config


def add_layer(maker, prefix, is_dense):
    config = maker.config
    maker.norm(f"{prefix}.input_layernorm")
    _add_attention(maker, f"{prefix}.self_attn")
    maker.norm(f"{prefix}.post_attention_layernorm")
    if is_dense:
        return maker.gated_unit(f"{prefix}.mlp", config["intermediate_size"])
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    maker.linear(f"{prefix}.mlp.gate.weight", count, maker.hidden, gain=1.5)
    if config["model_type"] != "deepseek_v2":
        maker.add(f"{prefix}.mlp.gate.e_score_correction_bias", (count,), 0.3, 0.5)
    maker.linear(f"{prefix}.mlp.experts.gate_up_proj", count, 2 * width, maker.hidden)
    maker.linear(f"{prefix}.mlp.experts.down_proj", count, maker.hidden, width, gain=0.5)
    maker.gated_unit(f"{prefix}.mlp.shared_experts", width * config["n_shared_experts"])


def _add_attention(maker, prefix):
    """Both latents are small before their norms, so that the norms' epsilon shows."""
    config, hidden = maker.config, maker.hidden
    heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotary, values = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    gain = 0.6 if config.get("rope_scaling") else 1.2  # YaRN sharpens the scores
    if query_rank := config["q_lora_rank"]:
        maker.linear(f"{prefix}.q_a_proj.weight", query_rank, hidden, gain=2**-7)
        maker.norm(f"{prefix}.q_a_layernorm", query_rank)
        maker.linear(f"{prefix}.q_b_proj.weight", heads * (plain + rotary), query_rank, gain=gain)
    else:
        maker.linear(f"{prefix}.q_proj.weight", heads * (plain + rotary), hidden, gain=gain)
    maker.linear(f"{prefix}.kv_a_proj_with_mqa.weight", rank + rotary, hidden)
    maker.weights[f"{prefix}.kv_a_proj_with_mqa.weight"][:rank] *= 2**-7
    maker.norm(f"{prefix}.kv_a_layernorm", rank)
    maker.linear(f"{prefix}.kv_b_proj.weight", heads * (plain + values), rank)
    maker.linear(f"{prefix}.o_proj.weight", hidden, heads * values)
    for part in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj") * config.get("attention_bias", 0):
        maker.bias(f"{prefix}.{part}")


def add_layers(maker):
    config, depth = maker.config, maker.config["num_hidden_layers"]
    for index in range(depth + config.get("num_nextn_predict_layers", 0)):
        prefix = f"model.layers.{index}"
        add_layer(maker, prefix, index < config["first_k_dense_replace"])
        if index >= depth:
            maker.linear(f"{prefix}.eh_proj.weight", maker.hidden, 2 * maker.hidden)
            for name in "enorm", "hnorm", "shared_head.norm":
                maker.norm(f"{prefix}.{name}")
            maker.weights[f"{prefix}.embed_tokens.weight"] = maker.weights[
                "model.embed_tokens.weight"
            ]


def converted_weights(config, weights):
    """Those that the gguf package has no name for, and the rest under names that it knows."""
    named, rest = {}, {}
    for name, values in weights.items():
        if own := re.search(r"(\d+)\.(eh_proj|[eh]norm|shared_head.norm|embed_tokens)", name):
            named[f"blk.{own[1]}.nextn.{own[2].replace('.', '_')}.weight"] = values
        elif "kv_b_proj" in name:
            by_head = values.reshape(config["num_attention_heads"], -1, config["kv_lora_rank"])
            keys, values = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
            rest[name.replace("kv_b", "k_b")] = keys.swapaxes(1, 2)
            rest[name.replace("kv_b", "v_b")] = values
        else:
            rest[name.replace("correction_bias", "correction.bias")] = values
    return named, rest


def add_settings(writer, config):
    rank, rotary = config["kv_lora_rank"], config["qk_rope_head_dim"]
    predictors = config.get("num_nextn_predict_layers", 0)
    writer.add_block_count(config["num_hidden_layers"] + predictors)
    writer.add_head_count_kv(1)
    writer.add_key_length(rank + rotary)
    writer.add_value_length(rank)
    writer.add_key_length_mla(config["qk_nope_head_dim"] + rotary)
    for name, add in {
        "num_nextn_predict_layers": writer.add_nextn_predict_layers,
        "q_lora_rank": writer.add_q_lora_rank,
        "kv_lora_rank": writer.add_kv_lora_rank,
        "qk_rope_head_dim": writer.add_rope_dimension_count,
        "v_head_dim": writer.add_value_length_mla,
        "first_k_dense_replace": writer.add_leading_dense_block_count,
        "n_routed_experts": writer.add_expert_count,
        "n_shared_experts": writer.add_expert_shared_count,
        "n_group": writer.add_expert_group_count,
        "topk_group": writer.add_expert_group_used_count,
        "norm_topk_prob": writer.add_expert_weights_norm,
        "routed_scaling_factor": writer.add_expert_weights_scale,
    }.items():
        if config.get(name):
            add(config[name])
    if scoring := config["scoring_func"]:
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType[scoring.upper()])
    if yarn := config["rope_scaling"]:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn["factor"])
        writer.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_log_mul(0.1 * yarn["mscale_all_dim"])


def expected_mtp_logits(tiny, tokens):
    """transformers skips the block, so its weights are loaded as a model of one layer."""
    import torch
    from support.tiny_models import load_transformers

    prefix = f"model.layers.{tiny.config['num_hidden_layers']}."
    own = {name.removeprefix(prefix): w for name, w in tiny.weights.items() if prefix in name}
    weights = {f"model.layers.0.{name}": values for name, values in own.items()}
    weights |= {
        name: tiny.weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")
    }
    weights["model.norm.weight"] = own["shared_head.norm.weight"]
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
    folder = write_folder(tiny.directory / "mtp", tiny.config | one_layer, encoded_entries(weights))

    def norm(inputs, name):
        gain = torch.from_numpy(own[f"{name}.weight"])
        return torch.rms_norm(inputs, gain.shape, gain, tiny.config["rms_norm_eps"])

    with torch.no_grad():
        trunk, ids = tiny.transformers.model, torch.tensor([tokens])
        hidden = trunk(ids[:, :-1], use_cache=False).last_hidden_state
        halves = norm(trunk.embed_tokens(ids[:, 1:]), "enorm"), norm(hidden, "hnorm")
        inputs = torch.cat(halves, dim=-1) @ torch.from_numpy(own["eh_proj.weight"]).T
        return load_transformers(folder)(inputs_embeds=inputs, use_cache=False).logits[0].numpy()
