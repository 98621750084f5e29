"""What a serving gate stores."""

import hashlib
import json
from dataclasses import dataclass
from typing import Literal, Self

from headrace.measure.environment import Fingerprint
from headrace.measure.records import Record
from headrace.measure.schedule import Run


@dataclass(frozen=True)
class Golden(Record):
    """A greedy continuation. Servers answer in text, so each token's text is kept beside it."""

    prompt: list[int]
    ids: list[int]
    pieces: list[str]


@dataclass(frozen=True)
class Goldens(Record):
    version: Literal[1]
    checkpoint: Fingerprint
    recorded_from: str
    cases: list[Golden]


@dataclass(frozen=True)
class Load(Record):
    prompt: int
    decode: int
    concurrency: list[int]
    rounds: int  # requests that each client sends in a run, one after another
    repeats: int


@dataclass(frozen=True)
class GatePlan(Record):
    model: Fingerprint
    server_a: str
    server_b: str
    prompt_source: str
    load: Load
    least_agreement: float


@dataclass(frozen=True)
class WithheldPrompts(Record):
    """All that a bundle keeps of a user's prompts."""

    lengths: list[int]
    sha256: str  # of all together, so that no single prompt can be confirmed by guessing it

    @classmethod
    def of(cls, prompts: list[list[int]]) -> Self:
        return cls(
            list(map(len, prompts)), hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
        )


@dataclass(frozen=True)
class GateTokens(Record):
    prompts: list[list[int]]  # request i sends its tag, then prompt i, cut to the planned length
    goldens: Goldens | None
    withheld: WithheldPrompts | None = None  # `prompts` is then empty


@dataclass(frozen=True)
class Exchange(Record):
    """One timed request. Times run from the start of its run; counts are the server's own."""

    tag: list[int]
    tokens_sent: int
    sent_s: float
    text_arrivals_s: list[float]
    ended_s: float
    prompt_tokens: int
    cached_tokens: int | None
    completion_tokens: int


@dataclass(frozen=True)
class GateRun(Run):
    server: str  # what it says of itself
    answers: list[list[str]]  # by golden: the reply, and one more after each disagreement
    exchanges: list[Exchange]
