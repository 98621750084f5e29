"""Tiny models of Gemma 4, gpt-oss and Flint, and what llama.cpp's converter does to them."""

import re
from functools import cached_property

import gguf
import numpy as np
from support.tiny_gguf import add_settings
from support.tiny_models import TinyModel, load_transformers
from support.tiny_safetensors import encoded_entries, write_folder
from support.tiny_weights import COMMON, WeightMaker

from headrace.checkpoint.quant_types import QuantType

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = COMMON | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "sliding_window": 20}
LLAMA_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


class WindowedModel(TinyModel):
    """A subclass gives its CONFIG, the NAMES that GGUF has for its modules, and its layers."""

    def __init__(self, directory, architecture, quant_type=QuantType.F32, **overrides):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.name = directory, architecture
        self.architecture = architecture.removesuffix("-e")
        self.quant_type, self.scaling = quant_type, None
        self.config = config = SIZES | self.CONFIG | overrides
        config["num_hidden_layers"] = len(config["layer_types"])
        maker = WeightMaker(config, seed=0)
        self.weights = maker.weights
        self.add_ends(maker)
        for index, kind in enumerate(config["layer_types"]):
            self.add_layer(maker, f"model.layers.{index}", index, kind)

    def add_ends(self, maker):
        maker.add("model.embed_tokens.weight", (self.config["vocab_size"], maker.hidden), 1)
        maker.norm("model.norm")
        maker.linear("lm_head.weight", self.config["vocab_size"], maker.hidden, gain=2.0)

    @property
    def gguf_tensors(self):
        tensors, names = {}, LLAMA_NAMES | self.NAMES
        for name, values in self.weights.items():
            layer, own = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*)", name).groups()
            module, _, kind = own.rpartition(".")
            new = names.get(own) or f"{names[module]}.{kind}"
            for part, rows in self.converted(new, values).items():
                tensors[f"blk.{layer}.{part}" if layer else part] = np.ascontiguousarray(rows)
        return tensors

    def converted(self, name, values):
        return {name: values}

    def write_gguf(self, name, tensors=None, **options):
        return super().write_gguf(name, tensors, settings=self.add_settings, **options)

    def add_settings(self, writer, config):
        add_settings(writer, config | {"model_type": "", "rope_scaling": None})
        writer.add_sliding_window(config["sliding_window"])


class Gemma4(WindowedModel):
    CONFIG = {
        "model_type": "gemma4_text",
        "architectures": ["Gemma4ForCausalLM"],
        "layer_types": [SLIDING, FULL],
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 300.0},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5e4},
        },
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "final_logit_softcapping": 3.0,
        "tie_word_embeddings": True,
    }
    NAMES = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm{n}": f"post_ffw_norm{n}" for n in ("", "_1", "_2")},
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    }

    def add_ends(self, maker):
        tokens, hidden = self.config["vocab_size"], maker.hidden
        maker.add("model.embed_tokens.weight", (tokens, hidden), hidden**-0.5)
        maker.add("model.norm.weight", (hidden,), 1.5)  # of both signs, or the head only repeats
        if width := self.config["hidden_size_per_layer_input"]:
            self.config["vocab_size_per_layer_input"] = tokens
            rows = width * self.config["num_hidden_layers"]
            maker.add("model.embed_tokens_per_layer.weight", (tokens, rows), width**-0.5)
            maker.linear("model.per_layer_model_projection.weight", rows, hidden)
            maker.add("model.per_layer_projection_norm.weight", (width,), 0.2, 1)

    def add_layer(self, maker, prefix, index, kind):
        config, hidden = self.config, maker.hidden

        def norm(name, mean=1.0, width=hidden):
            maker.add(f"{prefix}.{name}.weight", (width,), 0.2 * mean, mean)

        size = config["global_head_dim" if kind == FULL else "head_dim"]
        queries = size * config["num_attention_heads"]
        maker.linear(f"{prefix}.self_attn.q_proj.weight", queries, hidden)
        maker.linear(f"{prefix}.self_attn.o_proj.weight", hidden, queries)
        norm("self_attn.q_norm", 1.5 * size**-0.5, size)
        is_shared = index >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
        if not is_shared:
            for part in "k" if kind == FULL and config["attention_k_eq_v"] else "kv":
                rows = size * self.kv_heads(kind)
                maker.linear(f"{prefix}.self_attn.{part}_proj.weight", rows, hidden)
            norm("self_attn.k_norm", 1.0, size)
        doubles = is_shared and config.get("use_double_wide_mlp", False)
        maker.gated_unit(f"{prefix}.mlp", config["intermediate_size"] << doubles)
        for name in "input", "pre_feedforward":
            norm(f"{name}_layernorm")
        norm("post_attention_layernorm", 0.3)
        norm("post_feedforward_layernorm", 0.2)
        maker.add(f"{prefix}.layer_scalar", (1,), 0.02, 0.9)
        if config["enable_moe_block"]:
            count, width = config["num_experts"], config["moe_intermediate_size"]
            maker.linear(f"{prefix}.router.proj.weight", count, hidden)
            maker.add(f"{prefix}.router.scale", (hidden,), 0.5 * hidden**0.5, 1.5 * hidden**0.5)
            maker.add(f"{prefix}.router.per_expert_scale", (count,), 0.5, 1)
            maker.linear(f"{prefix}.experts.gate_up_proj", count, 2 * width, hidden)
            maker.linear(f"{prefix}.experts.down_proj", count, hidden, width)
            for when, number in ("pre", 2), ("post", 1), ("post", 2):
                norm(f"{when}_feedforward_layernorm_{number}")
        if width := config["hidden_size_per_layer_input"]:
            maker.linear(f"{prefix}.per_layer_input_gate.weight", width, hidden)
            maker.linear(f"{prefix}.per_layer_projection.weight", hidden, width)
            norm("post_per_layer_input_norm", 0.15)

    def kv_heads(self, kind):
        own = kind == FULL and self.config["num_global_key_value_heads"]
        return own or self.config["num_key_value_heads"]

    @property
    def gguf_tensors(self):
        pairs = self.config["global_head_dim"] // 2
        divisors = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)
        return super().gguf_tensors | {"rope_freqs.weight": divisors}

    def add_settings(self, writer, config):
        left_out = {"model_type": "", "head_dim": config["global_head_dim"]}
        super().add_settings(writer, config | left_out)
        kinds = config["layer_types"]
        writer.add_head_count_kv([*map(self.kv_heads, kinds)])
        writer.add_sliding_window_pattern([kind == SLIDING for kind in kinds])
        writer.add_key_length_swa(config["head_dim"])
        writer.add_rope_dimension_count_swa(config["head_dim"])
        writer.add_rope_freq_base_swa(config["rope_parameters"][SLIDING]["rope_theta"])
        writer.add_shared_kv_layers(config["num_kv_shared_layers"])
        writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])
        writer.add_final_logit_softcapping(config["final_logit_softcapping"])
        if config["enable_moe_block"]:
            writer.add_expert_used_count(config["top_k_experts"])


class Gemma4E(Gemma4):
    CONFIG = Gemma4.CONFIG | {
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "enable_moe_block": False,
        "hidden_size_per_layer_input": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    }


class GptOss(WindowedModel):
    """Its experts' weights are exact in MXFP4, and are held as [expert, row, column]."""

    CONFIG = {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "layer_types": [SLIDING, FULL],
        "attention_bias": True,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 7.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 16.0,
            "truncate": False,
            "original_max_position_embeddings": 256,
        },
    }
    NAMES = {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        **{
            f"mlp.experts.{part}_proj{suffix}": f"ffn_{part}_exps.{kind}"
            for part in ("gate_up", "down")
            for suffix, kind in (("", "weight"), ("_bias", "bias"))
        },
    }
    FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def add_layer(self, maker, prefix, index, kind):
        count, width = self.config["num_local_experts"], self.config["intermediate_size"]
        for name in "input", "post_attention":
            maker.norm(f"{prefix}.{name}_layernorm")
        maker.attention(f"{prefix}.self_attn")
        maker.add(f"{prefix}.self_attn.sinks", (self.config["num_attention_heads"],), 1.5, 3)
        maker.linear(f"{prefix}.mlp.router.weight", count, maker.hidden, gain=1.5)
        maker.bias(f"{prefix}.mlp.router")
        # The first product is large enough to meet the clamps.
        shapes = {"gate_up": (2 * width, maker.hidden, 4), "down": (maker.hidden, width, 0.03)}
        for part, (rows, columns, gain) in shapes.items():
            name, usual = f"{prefix}.mlp.experts.{part}_proj", np.log2(gain / 3 / columns**0.5)
            codes = maker.rng.integers(0, 16, (count, rows, columns // 32, 32), np.uint8)
            powers = round(usual) + maker.rng.integers(-1, 2, codes.shape[:3])
            values = self.FP4[codes] * np.exp2(powers, dtype=np.float32)[..., None]
            self.weights[name] = values.reshape(count, rows, columns)
            self.packed[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
            self.packed[f"{name}_scales"] = (127 + powers).astype(np.uint8)
            maker.add(f"{name}_bias", (count, rows), 0.5 * gain**0.3)

    @cached_property
    def packed(self):
        return {}

    def converted(self, name, values):
        if "gate_up" not in name:
            return {name: values}
        halves = {"gate": values[:, 0::2], "up": values[:, 1::2]}
        return {name.replace("gate_up", part): rows for part, rows in halves.items()}

    def add_settings(self, writer, config):
        super().add_settings(writer, config)
        scaling = config["rope_scaling"]
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(scaling["factor"])
        writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])

    @cached_property
    def safetensors(self):
        floats = {n: w for n, w in self.weights.items() if f"{n}_blocks" not in self.packed}
        entries = {name: ("U8", data.shape, data) for name, data in self.packed.items()}
        config = self.config | {"quantization_config": {"quant_method": "mxfp4"}}
        return write_folder(self.directory / self.name, config, encoded_entries(floats) | entries)

    @cached_property
    def unpacked(self):
        """The folder that transformers saves in floats."""
        turned = {n: w.swapaxes(1, 2) if w.ndim == 3 else w for n, w in self.weights.items()}
        return self.write_safetensors("unpacked", turned)

    @cached_property
    def transformers(self):
        return load_transformers(self.unpacked)


class Flint(WindowedModel):
    CONFIG = {
        "model_type": "flint",
        "architectures": ["FlintForCausalLM"],
        "layer_types": [FULL, SLIDING],
        "no_rope_layer_indices": [0],
        "mlp_only_layers": [0],
        "num_experts": 16,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    }
    NAMES = {
        "post_attention_layernorm": "ffn_norm",
        "self_attn.softmax_offset": "attn_sinks.weight",
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "mlp.experts.down_proj": "ffn_down_exps.weight",
        **{f"mlp.shared_expert.{n}_proj": f"ffn_{n}_shexp" for n in ("gate", "up", "down")},
    }

    def add_layer(self, maker, prefix, index, kind):
        for name in "input", "post_attention":
            maker.norm(f"{prefix}.{name}_layernorm")
        maker.attention(f"{prefix}.self_attn")
        for part in "qk":
            maker.norm(f"{prefix}.self_attn.{part}_norm", self.config["head_dim"])
        heads = self.config["num_attention_heads"]
        maker.add(f"{prefix}.self_attn.softmax_offset", (heads,), 1.5, 3)
        if index in self.config["mlp_only_layers"]:
            return maker.gated_unit(f"{prefix}.mlp", self.config["intermediate_size"])
        maker.feed_forward(prefix)
        del self.weights[f"{prefix}.mlp.shared_expert_gate.weight"]

    def converted(self, name, values):
        if "gate_up" not in name:
            return {name: values}
        names = (name.replace("gate_up", part) for part in ("gate", "up"))
        return dict(zip(names, np.split(values, 2, axis=1), strict=True))

    def add_settings(self, writer, config):
        super().add_settings(writer, config)
        windowed = [kind == SLIDING for kind in config["layer_types"]]
        writer.add_sliding_window_pattern(windowed)
        writer.add_array("flint.attention.rope_pattern", windowed)
        writer.add_expert_weights_norm(config["norm_topk_prob"])
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)

    @cached_property
    def safetensors(self):
        return self.write_safetensors(self.name, self.separate_weights)


FAMILIES = {"gemma4": Gemma4, "gemma4-e": Gemma4E, "gpt-oss": GptOss, "flint": Flint}
