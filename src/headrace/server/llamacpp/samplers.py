"""llama.cpp's `samplers`: which of them apply, and in what order."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import combinations

from headrace.frontend.job import Job
from headrace.frontend.processor import Processor
from headrace.server.http.errors import unsupported

# In llama.cpp's default order, each with the settings that switch it off.
_SAMPLERS: dict[str, dict[str, float]] = {
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_n_sigma": {"top_n_sigma": 0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1},
}
# `infill` is greedy here, and the others' own parameters are refused unless they are off.
_UNORDERED = "infill", "adaptive_p", "tfs_z"
_SPELLINGS = {
    **{name.replace("_", ""): name for name in (*_SAMPLERS, *_UNORDERED)},
    "nucleus": "top_p",
    "temp": "temperature",
    "typ": "typ_p",
    "typicalp": "typ_p",
    **dict(zip("edskypmxtiaf", (*_SAMPLERS, *_UNORDERED), strict=True)),
}
# The engine's two orders, by `temperature_last`.
_ORDERS = {False: ["penalties", "dry", "temperature", *list(_SAMPLERS)[2:-1]], True: [*_SAMPLERS]}
_COMMUTING = {"top_k", "min_p"}, {"temperature", "top_k"}, {"temperature", "top_n_sigma"}


def with_samplers(job: Job, samplers: Sequence[str], processor: Processor) -> Job:
    """`samplers` are names, or a string of letters. Those that are off may stand anywhere."""
    listed = list(map(_name, samplers))
    sampling = asdict(processor.sampling(job.sampling))
    sampling["top_n_sigma"] = max(sampling["top_n_sigma"], 0)
    for name in _SAMPLERS.keys() - listed:
        sampling |= _SAMPLERS[name]
    if "infill" in listed:  # llama.cpp's keeps only the few likeliest tokens
        return replace(job, sampling=sampling | {"temperature": 0})
    active = [name for name in listed if not _SAMPLERS.get(name, {}).items() <= sampling.items()]
    for last, order in _ORDERS.items():
        if all(
            order.index(early) < order.index(late) or {early, late} in _COMMUTING
            for early, late in combinations(active, 2)
        ):
            return replace(job, sampling=sampling | {"temperature_last": last})
    raise unsupported(
        "that order of samplers",
        f"list them as {', '.join(_SAMPLERS)}; the temperature may also follow dry",
    )


def _name(spelling: str) -> str:
    if name := _SPELLINGS.get(spelling.lower().replace("_", "").replace("-", "")):
        return name
    raise unsupported(f"{spelling[:40]!r} in samplers", f"choose from {', '.join(_SAMPLERS)}")
