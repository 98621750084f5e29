"""The config and weights of a small random model, named as transformers saves them.

The gains make every block matter to the logits, while rounding does not: see
tests/models/test_sensitivity.py.
"""

import numpy as np

from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.values import decode
from support.families import deepseek, qwen
from support.random_tensors import encode_floats

COMMON = {
    "vocab_size": 320,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e4,
    "intermediate_size": 256,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 257,
    "eos_token_id": 259,
}
MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 64,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
CONFIGS = {
    "qwen35moe": {
        "model_type": "qwen3_5_moe_text",
        "architectures": ["Qwen3_5MoeForCausalLM"],
        **HYBRID,
        **MOE,
        "shared_expert_intermediate_size": 96,
    },
    "qwen3next": {**HYBRID, **MOE, "shared_expert_intermediate_size": 96, **qwen.NEXT},
    "qwen4exp": {**HYBRID, **MOE, "shared_expert_intermediate_size": 96, **qwen.FLASH_NEXT},
    "qwen35": {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], **HYBRID},
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 64,
        **MOE,
        "norm_topk_prob": True,
    },
    "qwen3": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "head_dim": 64,
        "tie_word_embeddings": True,
    },
    "granitemoe": {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 64,
        "attention_multiplier": 0.25,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.75,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "deepseek2": deepseek.V3,
    "qwen2": {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]},
    "mixtral": {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 64,
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "num_hidden_layers": 3,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "sliding_window": 20,
        "sliding_window_pattern": 3,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
    },
    "llama": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
}


def tiny_config(architecture, quant_type=QuantType.F32, **overrides):
    """Rows are widened to whole blocks of the encoding."""
    config = COMMON | CONFIGS[architecture]
    if quant_type.block_weights == 256:
        config |= {name: 256 for name in config if name.endswith("intermediate_size")}
        config["hidden_size"] = 256
        config |= deepseek.WHOLE_BLOCKS if deepseek.is_deepseek(config) else {}
        if is_hybrid(config):
            config["linear_num_value_heads"] = 8
    return config | overrides


def is_hybrid(config):
    return "linear_num_key_heads" in config


def is_gemma(config):
    return config["model_type"].startswith("gemma")


def norms_add_one(config):
    return is_hybrid(config) or is_gemma(config)


def head_dim(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def expert_count(config):
    return config.get("num_experts") or config.get("num_local_experts") or 0


class WeightMaker:
    """Every value is exact in BF16, so that files of each float type hold the same model."""

    def __init__(self, config, seed):
        self.config = config
        self.hidden = config["hidden_size"]
        self.rng = np.random.default_rng(seed)
        self.weights = {}

    def add(self, name, shape, std, mean=0.0):
        values = mean + std * self.rng.standard_normal(shape, np.float32)
        rounded = decode(encode_floats(values, QuantType.BF16), QuantType.BF16)
        self.weights[name] = rounded.reshape(shape)

    def linear(self, name, *shape, gain=1.0):
        self.add(name, shape, gain * shape[-1] ** -0.5)

    def bias(self, name):
        self.add(f"{name}.bias", self.weights[f"{name}.weight"].shape[:1], 0.5)

    def norm(self, name, width=None):
        self.add(
            f"{name}.weight", (width or self.hidden,), 0.2, 0 if norms_add_one(self.config) else 1
        )

    def attention(self, prefix):
        config, size = self.config, head_dim(self.config)
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        gated = is_hybrid(config)
        self.linear(f"{prefix}.q_proj.weight", queries * (1 + gated), self.hidden)
        self.linear(f"{prefix}.k_proj.weight", keys, self.hidden)
        self.linear(f"{prefix}.v_proj.weight", keys, self.hidden)
        self.linear(f"{prefix}.o_proj.weight", self.hidden, queries, gain=2.0 if gated else 1.0)
        biased = (
            "qkv" if config["model_type"] == "qwen2" else "qkvo" * config.get("attention_bias", 0)
        )
        for part in biased:
            self.bias(f"{prefix}.{part}_proj")
        if config["model_type"].startswith(("qwen3", "gemma")):
            self.norm(f"{prefix}.q_norm", size)
            self.norm(f"{prefix}.k_norm", size)

    def delta_rule(self, prefix):
        config, heads = self.config, self.config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        for part, rows in {"qkv": channels, "z": values, "a": heads, "b": heads}.items():
            self.linear(f"{prefix}.in_proj_{part}.weight", rows, self.hidden)
        self.linear(f"{prefix}.conv1d.weight", channels, 1, config["linear_conv_kernel_dim"])
        self.add(f"{prefix}.A_log", (heads,), 0.8, -2.5)
        self.add(f"{prefix}.dt_bias", (heads,), 0.5)
        self.add(f"{prefix}.norm.weight", (config["linear_value_head_dim"],), 0.2, 1)
        self.linear(f"{prefix}.out_proj.weight", self.hidden, values, gain=0.4)

    def gated_unit(self, prefix, width):
        self.linear(f"{prefix}.gate_proj.weight", width, self.hidden)
        self.linear(f"{prefix}.up_proj.weight", width, self.hidden)
        self.linear(f"{prefix}.down_proj.weight", self.hidden, width, gain=0.4)
        for part in ("gate", "up", "down") if self.config.get("mlp_bias") else ():
            self.bias(f"{prefix}.{part}_proj")

    def feed_forward(self, prefix):
        config, experts = self.config, expert_count(self.config)
        if not experts:
            return self.gated_unit(f"{prefix}.mlp", config["intermediate_size"])
        names = "mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
        if config["model_type"] == "granitemoe":
            parts = "router.layer", "input_linear", "output_linear"
            names = [f"block_sparse_moe.{part}.weight" for part in parts]
        width = config.get("moe_intermediate_size", config["intermediate_size"])
        self.linear(f"{prefix}.{names[0]}", experts, self.hidden, gain=1.5)
        self.linear(f"{prefix}.{names[1]}", experts, 2 * width, self.hidden)
        self.linear(f"{prefix}.{names[2]}", experts, self.hidden, width, gain=0.5)
        if shared := config.get("shared_expert_intermediate_size"):
            self.gated_unit(f"{prefix}.mlp.shared_expert", shared)
            self.linear(f"{prefix}.mlp.shared_expert_gate.weight", 1, self.hidden)

    def layer(self, prefix, recurrent):
        self.norm(f"{prefix}.input_layernorm")
        if recurrent:
            self.delta_rule(f"{prefix}.linear_attn")
        else:
            self.attention(f"{prefix}.self_attn")
        self.norm(f"{prefix}.post_attention_layernorm")
        self.feed_forward(prefix)
        if is_gemma(self.config):
            self.norm(f"{prefix}.pre_feedforward_layernorm")
            for part in "attention", "feedforward":
                self.add(f"{prefix}.post_{part}_layernorm.weight", (self.hidden,), 0.1, -0.5)

    def predictor(self):
        self.linear("mtp.fc.weight", self.hidden, 2 * self.hidden)
        for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            self.norm(f"mtp.{name}")
        self.layer("mtp.layers.0", recurrent=False)


def tiny_weights(config, seed=0):
    maker = WeightMaker(config, seed)
    shape = config["vocab_size"], config["hidden_size"]
    multiplier = shape[1] ** 0.5 if is_gemma(config) else config.get("embedding_multiplier", 1)
    maker.add("model.embed_tokens.weight", shape, 1 / multiplier)
    if deepseek.is_deepseek(config):
        deepseek.add_layers(maker)
    else:
        for index in range(config["num_hidden_layers"]):
            recurrent = (index + 1) % config.get("full_attention_interval", 1) != 0
            maker.layer(f"model.layers.{index}", recurrent)
    maker.norm("model.norm")
    if config["tie_word_embeddings"]:
        # With gains of one sign, a tied head would only ever repeat its input.
        signs = maker.rng.choice(np.float32([-0.25, 0.25]), shape[1])
        gains = maker.weights["model.norm.weight"]
        gains[:] = 4 * signs - 1 if norms_add_one(config) else gains * signs
    else:
        maker.linear("lm_head.weight", *shape, gain=2.0)
    if config.get("mtp_num_hidden_layers"):
        maker.predictor()
    qwen.adapt(maker)
    return maker.weights
