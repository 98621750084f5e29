"""Rotary position frequencies, with the scalings that change nothing but the frequencies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.damage import damaged
from headrace.checkpoint.values import read_floats
from headrace.layers.ops import RoPE
from headrace.models.config import Key, ModelConfig
from headrace.models.decoder import Decoder
from headrace.models.loader import Name

FACTOR = Key("factor", "rope.scaling.factor")


def rope(
    model: Decoder, head_dim: int, *, interleaved: bool = False, sliding: bool = False
) -> RoPE:
    """With `sliding`, that of a family whose windowed layers have their own, which GGUF and older
    configs never scale."""
    config = model.config if model.is_gguf else _parameters(model.config, sliding)
    if model.is_gguf:
        key = Key(gguf="rope.dimension_count")
        share = model.defaults.get("partial_rotary_factor", 1)
        dimensions = config.count(key, int(head_dim * share))
    else:
        key = Key("partial_rotary_factor")
        dimensions = int(head_dim * config.number(key, 1))
    if dimensions % 2 or not 0 < dimensions <= head_dim:
        raise config.invalid(key, f"an even share of the {head_dim} dimensions of a head")
    theta = Key("rope_theta", "rope.freq_base_swa" if sliding else "rope.freq_base")
    frequencies = config.number(theta, 1e4) ** -(np.arange(0, dimensions, 2) / dimensions)
    if not (model.is_gguf and sliding):
        frequencies /= _divisors(config, frequencies) * _stored_divisors(model, len(frequencies))
    return RoPE(tuple(frequencies.astype(np.float32).tolist()), interleaved)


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
    }.items():
        if config.has(key):
            outer[name] = config.get(key)
    return config.over(outer | own)


def _divisors(config: ModelConfig, frequencies: NDArray[np.float64]) -> NDArray[np.float64] | float:
    key = Key("rope_type" if config.has(Key("rope_type")) else "type", "rope.scaling.type")
    config.get(Key(gguf="rope.scaling.original_context_length"))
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
    turns = config.count(Key("original_max_position_embeddings")) * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / config.number(FACTOR))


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
