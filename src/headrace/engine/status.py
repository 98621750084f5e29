"""A snapshot of the engine, for dashboards and metrics."""

from collections.abc import Mapping
from dataclasses import dataclass

from headrace.arrays import Bytes
from headrace.experts.counters import TierCounters


@dataclass(slots=True)
class Totals:
    """Counts since the engine started."""

    requests: int = 0
    failures: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Usage:
    """What is `cached` holds a prefix for later requests, and is given up on demand."""

    total: int
    active: int
    cached: int


@dataclass(frozen=True)
class Status:
    """Taken a few times a second while the engine works, and whenever it falls idle."""

    running: int
    waiting: int
    pages: Usage
    state_slots: Usage
    totals: Totals
    counters: TierCounters
    residency: Mapping[int, Bytes]  # by layer, each expert's Tier
    prefill_tok_s: float  # of the latest prompt
    decode_tok_s: float  # over all requests, while any was decoding since the previous snapshot
    problem: str | None  # why the engine is unhealthy; None when it is well
