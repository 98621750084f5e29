"""Rotary position frequencies, with the scalings that change nothing but the frequencies."""

import numpy as np
from numpy.typing import NDArray

from headrace.backends.blocks import RoPE
from headrace.checkpoint.damage import damaged
from headrace.checkpoint.values import read_floats
from headrace.models.config import ModelConfig
from headrace.models.loader import WeightLoader


def build_rotary(
    settings: ModelConfig, weights: WeightLoader, head_dim: int, share: float, interleaved: bool
) -> RoPE:
    """`share` is the part of each head that turns, unless the model says otherwise."""
    key = "rope.dimension_count" if weights.is_gguf else "partial_rotary_factor"
    if weights.is_gguf:
        dimensions = settings.count(key, int(head_dim * share))
    else:
        dimensions = int(head_dim * settings.number(key, share))
    if dimensions % 2 or not 0 < dimensions <= head_dim:
        raise settings.invalid(key, f"an even share of the {head_dim} dimensions of a head")
    frequencies = settings.number("rope_theta", 1e4) ** -(np.arange(0, dimensions, 2) / dimensions)

    key = "type" if settings.get("rope_type") is None else "rope_type"
    # Without a type, llama.cpp takes a factor to be linear.
    kind = settings.get(key, "linear" if settings.get("factor") else "default")
    if kind == "linear":
        frequencies /= settings.number("factor")
    elif kind == "llama3":
        frequencies /= _llama3_divisors(settings, frequencies)
    elif kind not in ("default", "none", "mrope"):  # for text, mrope's three axes are one
        raise settings.unsupported(key)

    if weights.has("rope_freqs"):  # how GGUF stores Llama 3's scaling
        stored = weights.plain("rope_freqs", None, dimensions // 2)
        divisors = read_floats(stored)
        if not (divisors > 0).all():
            raise damaged(stored.data.path, f"{stored.name} is not positive")
        frequencies /= divisors
    return RoPE(tuple(frequencies.astype(np.float32).tolist()), interleaved)


def _llama3_divisors(
    settings: ModelConfig, frequencies: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Slow pairs turn `factor` times slower, fast ones are kept, and those between are blended."""
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    if high <= low:
        raise settings.invalid("high_freq_factor", "a number above low_freq_factor")
    turns = settings.count("original_max_position_embeddings") * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / settings.number("factor"))
