"""One request's progress through the engine."""

import hashlib
import time
from dataclasses import dataclass, field

from headrace.arrays import Floats
from headrace.backends.protocol import Span
from headrace.engine.cache.radix import Node, Tokens
from headrace.engine.cache.scores import Table
from headrace.engine.cache.snapshots import Snapshot
from headrace.engine.requests import FinishReason, Listener, Request, Stats
from headrace.engine.sampling.pacing import Pacing
from headrace.engine.sampling.sampler import Sampler
from headrace.engine.speculative.lookup import Lookup
from headrace.errors import HeadraceError
from headrace.experts.counters import TierCounters

Outcome = FinishReason | HeadraceError


@dataclass(frozen=True)
class Moment:
    time: float
    counters: TierCounters


@dataclass(eq=False, slots=True)
class RequestState:
    """While it runs, `computed < len(tokens)`: the last token is the next step's input.

    The first `len(nodes)` of its pages belong to the radix cache, and the rest are its own.
    """

    request: Request
    listener: Listener
    sampler: Sampler
    tokens: list[int]  # the prompt, then the reply so far
    prompt_tokens: int
    max_tokens: int
    in_step: bool = False  # waits until the prompts submitted with it are prefilled too
    context_bound: bool = False  # `max_tokens` is the room left in the context

    computed: int = 0
    pages: tuple[int, ...] = ()
    nodes: list[Node] = field(default_factory=list)
    state: int = 0
    snapshots: dict[int, int] = field(default_factory=dict)  # position -> slot set aside for it
    turn: list[Snapshot] = field(default_factory=list)  # those taken, while they last
    outgrown: Snapshot | None = None  # to be retired once it has a successor
    lookup: Lookup = field(default_factory=Lookup)
    pacing: Pacing = field(default_factory=Pacing)
    trail: tuple[int, ...] = ()  # slots lent for one speculative step
    undrafted: list[Floats] = field(default_factory=list)  # latest rows the MTP block has not read

    scored: int = 0  # prompt positions whose logits have been reported
    scores: Table | None = None  # their logprobs, if the prefix cache is to keep them
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    outcome: Outcome | None = None
    paused: bool = False  # as its reader wishes; the scheduler follows
    submitted: float = field(default_factory=time.perf_counter)
    admitted: Moment | None = None
    first_token: Moment | None = None
    last_token_time: float = 0.0

    @property
    def generated_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def decoding(self) -> bool:
        return self.first_token is not None and self.computed == len(self.tokens) - 1

    @property
    def owes_scores(self) -> bool:
        wanted = self.request.prompt_logprobs is not None or self.request.keep_prompt_logits
        return wanted and self.scored < self.prompt_tokens - 1

    def span(self, start: int, length: int, trail: tuple[int, ...] = ()) -> Span:
        return Span(start, length, self.pages, self.state, trail, images=self.request.images)

    def cache_key(self, start: int, end: int) -> Tokens:
        """What the prefix cache files these tokens under. The salt goes into the very first, so
        sequences with different salts have no prefix in common. An image's content goes into its
        first token likewise."""
        key = self.tokens[start:end]
        for first, image in self.request.images:
            if start <= first < end:
                key[first - start] += image.digest << 32
        if key and start == 0 and (salt := self.request.cache_salt):
            digest = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
            key[0] += int.from_bytes(digest) << 32
        return tuple(key)

    def stats(self, now: Moment) -> Stats:
        admitted = self.admitted or now
        first_token = self.first_token or now
        return Stats(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            generated_tokens=self.generated_tokens,
            queue_seconds=admitted.time - self.submitted,
            prefill_seconds=first_token.time - admitted.time,
            decode_seconds=max(0.0, self.last_token_time - first_token.time),
            prefill_counters=first_token.counters - admitted.counters,
            decode_counters=now.counters - first_token.counters,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )
