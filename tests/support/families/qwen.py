"""Tiny Qwen3-Next and Qwen4 models, made from a Qwen3.5 model's weights, and their GGUF forms."""

import re
from itertools import count, islice

import gguf
import numpy as np

LAYERS = ["linear_attention", "full_attention"]
NEXT = {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
# Attention is dense within this budget. Beyond it, rounding can change which blocks are chosen.
FLASH_NEXT = {
    "model_type": "qwen4_exp_text",
    "architectures": ["Qwen4ExpForCausalLM"],
    "num_hidden_layers": 2,
    "layer_types": LAYERS,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 512,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ple_embed_dim": 128,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 16,
}
GGUF_NAMES = {
    r"(\w+)_hyper_connection\.": r"hc_\1_",
    "hc_mlp": "hc_ffn",
    r"^model\.hyper_connection_mixer\.": "output_hc_",
    r"^mtp\.hyper_connection_mixer\.": "mtp.layers.0.nextn.hc_head_",
    r"(_)hc_norm|input_mix_weight_|block_(?=inject)|(?<=inject)_weight": lambda m: (
        "_norm" * bool(m[1])
    ),
    r"ple\.ple_embedding\.|ple\.(?=conv|norm|key|value)": "ple_",
    r"(?<=key)_proj|(?<=value)_proj|self_attn\.": "",
    "_layernorm": "_norm",
}
PREDICTOR_NAMES = {
    "layers.0": "mtp_block",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "fc_embedding": "e_proj",
    "fc_hidden": "h_proj",
}
HASH_KEYS = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
    "ngram_heads_offsets": "head_offsets",
}


def is_next(config):
    return config["model_type"] == "qwen3_next"


def is_qwen4(config):
    return config["model_type"].startswith("qwen4")


def adapt(maker):
    if is_next(maker.config):
        _group_projections(maker.config, maker.weights)
    elif is_qwen4(maker.config):
        _add_streams(maker)


def _group_projections(config, weights):
    heads, keys = config["linear_num_key_heads"], config["linear_key_head_dim"]
    for name in [name for name in weights if name.endswith("in_proj_qkv.weight")]:
        qkv, z, b, a = (weights.pop(name.replace("qkv", part)) for part in ("qkv", "z", "b", "a"))
        qkvz = *np.split(qkv, [heads * keys, 2 * heads * keys]), z
        for whole, parts in ("qkvz", qkvz), ("ba", (b, a)):
            grouped = np.hstack([part.reshape(heads, -1, z.shape[1]) for part in parts])
            weights[name.replace("qkv", whole)] = grouped.reshape(-1, z.shape[1])


def hash_constants(config):
    base, longest = config["ngram_vocab_size_base"], config["ngram_size"]
    primes = (n for n in count(base) if all(n % divisor for divisor in range(2, n)))
    sizes = np.array([*islice(primes, (longest - 1) * config["heads_per_ngram"])])
    # Not those that the config's seed gives, so that only the stored ones match.
    multipliers = np.random.default_rng(0).integers(2**63 // config["vocab_size"], size=longest) | 1
    return dict(zip(HASH_KEYS, (multipliers, sizes, np.cumsum(sizes) - sizes), strict=True))


def _add_streams(maker):
    config, weights, hidden = maker.config, maker.weights, maker.hidden
    width, rank = config["hc_count"] * hidden, config["hc_lowrank"]

    def connection(prefix, injects=True):
        # Twice the usual gain makes up for the sigmoids' halving, and twice again for the mean.
        maker.add(f"{prefix}.hc_norm.weight", (width,), 0.4, 1)
        maker.linear(f"{prefix}.input_mix_weight_down.weight", rank, width, gain=2.0)
        maker.linear(f"{prefix}.input_mix_weight_up.weight", width, rank)
        if injects:
            maker.linear(
                f"{prefix}.block_inject_weight.weight", config["hc_count"], width, gain=1.5
            )

    for name in list(weights):
        prefix = name.rsplit(".", 2)[0]
        if name.endswith("input_layernorm.weight"):
            del weights[name], weights[f"{prefix}.post_attention_layernorm.weight"]
            connection(f"{prefix}.attn_hyper_connection")
            connection(f"{prefix}.mlp_hyper_connection")
        elif name in ("model.norm.weight", "mtp.norm.weight"):
            del weights[name]
            connection(f"{prefix}.hyper_connection_mixer", injects=False)
        elif name.endswith("q_proj.weight"):
            size = config["indexer_head_dim"]
            rows = (config["indexer_n_heads"] + 1) * size
            maker.linear(f"{prefix}.indexer.index_qk_proj.weight", rows, hidden)
            for part in "qk":
                maker.norm(f"{prefix}.{part}_norm", config["head_dim"])
                maker.norm(f"{prefix}.indexer.{part}_layernorm", size)
        elif name == "mtp.fc.weight":
            halves = np.split(weights.pop(name), 2, axis=1)
            weights["mtp.fc_embedding.weight"], weights["mtp.fc_hidden.weight"] = halves
            maker.norm("mtp.pre_fc_norm_hidden", width)
    for layer in config.get("ple_layer_ids") or ():
        _add_ngrams(maker, f"model.layers.{layer - 1}.ple", width)


def _add_ngrams(maker, prefix, width):
    config, joined = maker.config, maker.config["ple_embed_dim"]
    constants, shards = hash_constants(config), config["split_ngram_parts"]
    maker.weights |= {f"{prefix}.ple_embedding.{name}": each for name, each in constants.items()}
    sizes, multiple = (
        constants["ngram_heads_vocab_sizes"],
        config["make_ngram_vocab_size_divisible_by"],
    )
    shape = -(-sizes.sum() // multiple) * multiple // shards, joined // len(sizes)
    for shard in range(shards):
        maker.add(f"{prefix}.ple_embedding.ngram_embedding.shard_{shard}.weight", shape, 1)
    maker.linear(f"{prefix}.key_proj.weight", width, joined)
    maker.linear(f"{prefix}.value_proj.weight", maker.hidden, joined)
    maker.linear(f"{prefix}.conv1d.weight", width, 1, config["ple_conv_kernel_size"])
    for part in "key", "query", "conv":
        maker.norm(f"{prefix}.norm_{part}", width)


def converted_apart(config, weights):
    """The GGUF tensors that Qwen3.5 does not have in this form, and the other weights."""
    tensors, rest, depth = {}, dict(weights), config["num_hidden_layers"]
    own = "linear_attn" if is_next(config) else r"hyper_conn|indexer|\.ple\.|mtp\.fc_"
    for name in filter(re.compile(own).search, weights):
        values, block = rest.pop(name), re.search(r"(?<=model\.layers\.)\d+|$", name)[0] or depth
        converted = _delta_net if is_next(config) else _qwen4_part
        for new, part in converted(config, weights, name, values).items():
            is_global = new.startswith(("output_", "per_layer_"))
            tensors[new if is_global else f"blk.{block}.{new}"] = part
    return tensors, rest


def _delta_net(config, weights, name, values):
    match name.split("linear_attn.")[1]:
        case "in_proj_qkvz.weight":
            heads, keys = config["linear_num_key_heads"], config["linear_key_head_dim"]
            grouped = values.reshape(heads, -1, values.shape[1])
            cuts = [keys, 2 * keys, keys + grouped.shape[1] // 2]
            *qkv, z = (part.reshape(-1, values.shape[1]) for part in np.split(grouped, cuts, 1))
            return {"attn_qkv.weight": np.vstack(qkv), "attn_gate.weight": z}
        case "A_log":
            return {"ssm_a": -np.exp(values)}
        case "dt_bias":
            return {"ssm_dt.bias": values}
        case own:
            return {"ssm_" + re.sub("in_proj_|_proj", "", own): values.squeeze()}


def _qwen4_part(config, weights, name, values):
    if name.endswith("shard_0.weight"):
        shards = [each for other, each in weights.items() if ".shard_" in other]
        return {"per_layer_token_embd.weight": np.vstack(shards)}
    if "index_qk_proj" in name:
        queries, key = np.split(values, [-config["indexer_head_dim"]])
        return {"indexer.q_proj.weight": queries, "indexer.k_proj.weight": key}
    if "fc_hidden" in name:
        return {"nextn.eh_proj.weight": np.hstack([weights["mtp.fc_embedding.weight"], values])}
    if "_embedding." in name:
        return {}
    for old, new in GGUF_NAMES.items():
        name = re.sub(old, new, name)
    return {re.sub(r".*layers\.\d+\.", "", name): values.squeeze() + ("norm" in name)}


def add_settings(writer, config):
    blocks = config["layer_types"] + LAYERS[1:] * config.get("mtp_num_hidden_layers", 0)
    ratios = [config["indexer_compress_ratio"] * (kind == LAYERS[1]) for kind in blocks]
    writer.add_array(f"{writer.arch}.attention.compress_ratios", ratios)
    counts = {"hyper_connection.count": "hc_count", "attention.indexer.top_k": "indexer_budget"}
    if config.get("ple_layer_ids"):
        counts |= {
            f"ple.{name}": name for name in ("ngram_size", "heads_per_ngram", "eos_token_id")
        }
        counts["ple.conv_kernel"] = "ple_conv_kernel_size"
        for name, values in hash_constants(config).items():
            types = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
            writer.add_key_value(f"{writer.arch}.ple.{HASH_KEYS[name]}", values.tolist(), *types)
    for key, name in counts.items():
        writer.add_uint32(f"{writer.arch}.{key}", config[name])


def expected_predictor_logits(tiny, tokens):
    """From transformers' own block, which is given what the model's last layer was."""
    import torch
    from transformers.modeling_layers import MtpLayerHC

    trunk, ids, seen = tiny.transformers.model, torch.tensor([tokens]), {}
    last, mixer = trunk.layers[-1], trunk.hyper_connection_mixer
    block = MtpLayerHC(
        trunk.config, type(last), type(mixer.hc_norm), type(mixer), len(trunk.layers) - 1
    )
    weights = {name[4:]: each for name, each in tiny.weights.items() if name.startswith("mtp.")}
    for old, new in PREDICTOR_NAMES.items():
        weights = {name.replace(old, new): each for name, each in weights.items()}
    block.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})

    def note(layer, args, kwargs, streams):
        seen.update(kwargs, previous_hidden_state=streams)

    with torch.no_grad(), last.register_forward_hook(note, with_kwargs=True):
        trunk(ids[:, :-1], use_cache=False)
        mixed = block.eval()(trunk.embed_tokens(ids[:, 1:]), **{"position_ids": None} | seen)
        return tiny.transformers.lm_head(mixed)[0].numpy()
