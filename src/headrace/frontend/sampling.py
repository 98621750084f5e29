"""Where a reply's sampling settings come from: the request, then the model, then a fallback."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from headrace.engine.requests import SamplingParams

# llama.cpp's defaults. The far tail of a quantised model's distribution is mostly noise.
TRUNCATION = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}

# How clients of llama.cpp and vLLM say "random" and "off", and how the engine does.
_SPELLINGS = {"seed": (2**32 - 1, None), "top_k": (-1, 0)}


def sampling_for(
    given: Mapping[str, Any], defaults: Mapping[str, Any], greedy: bool
) -> SamplingParams:
    """Where neither asks for a kind of sampling, it is `greedy`, or else truncated."""
    settings = {**defaults, **{name: value for name, value in given.items() if value is not None}}
    for name, (theirs, ours) in _SPELLINGS.items():
        if isinstance(settings.get(name), Integral) and settings[name] == theirs:
            settings[name] = ours
    truncates = bool(settings.keys() & TRUNCATION)
    filters = truncates or settings.keys() & {"top_n_sigma", "typical_p", "xtc_probability"}
    settings.setdefault("temperature", 0.0 if greedy and not filters else 1.0)
    if settings["temperature"] and not (greedy or truncates):
        settings |= TRUNCATION
    return SamplingParams(**settings)
