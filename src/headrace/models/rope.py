"""Rotary position frequencies, with the scalings that do not depend on a sequence's length."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.damage import damaged
from headrace.checkpoint.values import read_floats
from headrace.layers.ops import RoPE
from headrace.models.config import Key, ModelConfig
from headrace.models.decoder import CONTEXT, Decoder
from headrace.models.loader import Name

FACTOR = Key("factor", "rope.scaling.factor")
ORIGINAL_CONTEXT = Key("original_max_position_embeddings", "rope.scaling.original_context_length")


def rope(
    model: Decoder,
    head_dim: int,
    *,
    interleaved: bool = False,
    sliding: bool = False,
    truncate: bool = True,
) -> RoPE:
    """With `sliding`, that of a family whose windowed layers have their own, which GGUF and older
    configs never scale. `truncate` is for a GGUF file that does not say whether YaRN does."""
    config = model.config if model.is_gguf else _parameters(model.config, sliding)
    if model.is_gguf:
        interleaved |= model.pairs_rope_rows
        own = Key(gguf="rope.dimension_count_swa")
        key = own if sliding and config.has(own) else Key(gguf="rope.dimension_count")
        share = model.defaults.get("partial_rotary_factor", 1)
        dimensions = config.count(key, int(head_dim * share))
    else:
        key = Key("partial_rotary_factor")
        dimensions = int(head_dim * config.number(key, 1))
    if dimensions % 2 or not 0 < dimensions <= head_dim:
        raise config.invalid(key, f"an even share of the {head_dim} dimensions of a head")
    theta = Key("rope_theta", "rope.freq_base_swa" if sliding else "rope.freq_base")
    base, gain = config.number(theta, 1e4), 1.0
    if config.get(_type_key(config)) == "proportional":  # the whole head's pairs; the first turn
        pairs = np.arange(head_dim // 2)
        frequencies = base ** -(2 * pairs / head_dim) / config.number(FACTOR, 1)
        return RoPE(tuple((frequencies * (2 * pairs < dimensions)).astype(np.float32).tolist()))
    frequencies = base ** -(np.arange(0, dimensions, 2) / dimensions)
    if not (model.is_gguf and sliding):
        if config.get(_type_key(config)) == "yarn":
            frequencies *= _yarn_shares(config, base, dimensions, truncate or not model.is_gguf)
            gain = _yarn_gains(config)[0]
            reach = config.number(FACTOR) * config.count(ORIGINAL_CONTEXT, config.get(CONTEXT))
            model.stretched_context = int(min(reach, 2**31 - 1))
        else:
            frequencies /= _divisors(config, frequencies)
        frequencies /= _stored_divisors(model, len(frequencies))
    return RoPE(tuple(frequencies.astype(np.float32).tolist()), interleaved, gain)


def yarn_score_gain(model: Decoder) -> float:
    """What DeepSeek's attention multiplies its score scale by."""
    config = model.config if model.is_gguf else _parameters(model.config, sliding=False)
    return _yarn_gains(config)[1] if config.get(_type_key(config)) == "yarn" else 1.0


def _parameters(config: ModelConfig, sliding: bool) -> ModelConfig:
    """The rotary settings of config.json in one place, in transformers' order of precedence."""
    own, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    if any(name.endswith("_attention") for name in own):
        layer_type = "sliding_attention" if sliding else "full_attention"
        if layer_type not in own:
            raise config.invalid(Key("rope_parameters"), f"an entry for {layer_type}")
        own = config.over(own).section(layer_type) | ({} if sliding else scaling)
    else:
        own = {} if sliding else scaling or own
    outer: dict[str, Any] = {}
    for name, key in {
        "rope_theta": Key("rope_local_base_freq" if sliding else "rope_theta"),
        "partial_rotary_factor": Key("partial_rotary_factor"),
        CONTEXT.json: CONTEXT,
    }.items():
        if config.has(key):
            outer[name] = config.get(key)
    return config.over(outer | own)


def _type_key(config: ModelConfig) -> Key:
    return Key("rope_type" if config.has(Key("rope_type")) else "type", "rope.scaling.type")


def _divisors(config: ModelConfig, frequencies: NDArray[np.float64]) -> NDArray[np.float64] | float:
    key = _type_key(config)
    config.get(ORIGINAL_CONTEXT)
    # Without a type, llama.cpp takes a factor to be linear.
    kind = config.get(key, "linear" if config.get(FACTOR) and config.is_gguf else "default")
    if kind == "linear":
        return config.number(FACTOR)
    if kind == "llama3":
        return _llama3_divisors(config, frequencies)
    if kind not in ("default", "none", "mrope"):  # for text, mrope's three axes are one
        raise config.unsupported(key)
    return 1.0


def _llama3_divisors(config: ModelConfig, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    """Slow pairs turn `factor` times slower, fast ones are kept, and those between are blended."""
    low, high = config.number(Key("low_freq_factor")), config.number(Key("high_freq_factor"))
    if high <= low:
        raise config.invalid(Key("high_freq_factor"), "a number above low_freq_factor")
    turns = config.count(ORIGINAL_CONTEXT) * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / config.number(FACTOR))


def _yarn_shares(
    config: ModelConfig, base: float, dimensions: int, truncate: bool
) -> NDArray[np.float64]:
    """Pairs that turn often in the original context are kept, those that barely turn are slowed
    by the factor, and a ramp joins them (Peng et al., 2023)."""
    if config.get(mix := Key("extrapolation_factor", "rope.scaling.yarn_ext_factor"), 1) != 1:
        raise config.unsupported(mix)
    context = config.count(ORIGINAL_CONTEXT, config.get(CONTEXT))

    def pair_that_turns(name: str, default: float) -> float:
        key = Key(name, f"rope.scaling.yarn_{name}")
        turns = config.number(key) if config.get(key) else default
        return dimensions / 2 * math.log(context / (2 * math.pi * turns)) / math.log(max(base, 2))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if config.get(Key("truncate", "rope.scaling.yarn_truncate"), truncate):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dimensions - 1)
    pairs = np.arange(dimensions // 2)
    slowed: NDArray[np.float64] = np.clip((pairs - first) / (last - first or 0.001), 0, 1)
    return 1 - slowed + slowed / config.number(FACTOR)


def _yarn_gains(config: ModelConfig) -> tuple[float, float]:
    """That of the cosines and sines, and DeepSeek's of the scores."""
    step = 0.1 * math.log(max(config.number(FACTOR), 1))
    own_key, all_key = Key("mscale"), Key("mscale_all_dim", "rope.scaling.yarn_log_multiplier")
    of_all = config.number(all_key) if config.get(all_key) else 0
    own = config.number(own_key) if config.get(own_key) else 0
    if config.is_gguf:  # which keeps a tenth of mscale_all_dim, and takes mscale to equal it
        own = of_all = 10 * of_all
    gain = (1 + step * own) / (1 + step * of_all) if own and of_all else 1 + step
    if config.get(given := Key("attention_factor", "rope.scaling.yarn_attn_factor")):
        gain = config.number(given)
    return gain, (1 + step * of_all) ** 2


def _stored_divisors(model: Decoder, pairs: int) -> NDArray[np.float32] | float:
    """How GGUF stores Llama 3's scaling."""
    name = Name("rope_freqs.weight")
    if not model.weights.has(name):
        return 1.0
    stored = model.weights.plain(name, pairs)
    divisors = read_floats(stored)
    if not (divisors > 0).all():
        raise damaged(stored.data.path, f"{stored.name} is not positive")
    return divisors
