"""Prefill and decode speed of a loaded engine on synthetic prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from headrace.engine import Engine
from headrace.engine.requests import Constraint, SamplingParams
from headrace.experts.counters import TierCounters
from headrace.measure.timing import run_pass, seconds_to_append
from headrace.measure.traffic import GB, hit_rates, weight_bytes
from headrace.measure.workload import FIRST_ID, Workload
from headrace.platform.memory import peak_resident_bytes

T = TypeVar("T")


@dataclass(frozen=True)
class Bench:
    """Lists have an entry for each repeat. Hit rates and bandwidths are of warm decoding."""

    prefill_tok_s: list[float]
    decode_tok_s: list[float]
    append_s: list[float]
    drafted_tokens: list[int]
    accepted_tokens: list[int]
    decode_steps: list[int]
    peak_ram_bytes: int
    peak_vram_bytes: int | None
    hit_rate: dict[str, float] | None
    achieved_gb_s: dict[str, float | None]
    generated_ids: list[list[list[int]]]  # by repeat, then sequence


def warm(repeats: Sequence[T]) -> Sequence[T]:
    """The first repeat fills the caches, so it counts only when it is alone."""
    return repeats[1:] or repeats


def bench(
    engine: Engine,
    workload: Workload,
    repeats: int,
    first_id: int = FIRST_ID,
    *,
    sampling: SamplingParams | None = None,
    logprobs: int | None = None,
    constraint: Constraint | None = None,
    append: int = 0,
) -> Bench:
    vocabulary = engine.model.vocabulary_size
    passes = [
        run_pass(
            engine,
            workload,
            workload.ids(repeat, vocabulary, first_id),
            sampling=sampling or SamplingParams(),
            logprobs=logprobs,
            constraint=constraint,
        )
        for repeat in range(repeats)
    ]
    longer = Workload(workload.prompt, append)
    chats = [longer.ids(repeat, vocabulary, first_id)[0] for repeat in range(repeats) if append]
    append_s = [seconds_to_append(engine, ids[:-append], ids[-append:]) for ids in chats]
    timings = [one.timing for one in passes]
    counters = sum((timing.decode_counters for timing in warm(timings)), TierCounters())
    seconds = sum(timing.decode_s for timing in warm(timings))
    steps = [one.decode_steps for one in passes]
    moved = {
        "weights": weight_bytes(engine.model, sum(warm(steps)), counters),
        "link": counters.link_bytes if engine.runner.gpu else None,
        "disk": counters.disk_bytes,
    }
    prompt_tokens = workload.sequences * workload.prompt
    decoded_tokens = workload.sequences * workload.decode
    return Bench(
        prefill_tok_s=[round(prompt_tokens / timing.prefill_s, 2) for timing in timings],
        decode_tok_s=[round(decoded_tokens / timing.decode_s, 2) for timing in timings],
        append_s=append_s,
        drafted_tokens=[one.drafted_tokens for one in passes],
        accepted_tokens=[one.accepted_tokens for one in passes],
        decode_steps=steps,
        peak_ram_bytes=peak_resident_bytes(),
        peak_vram_bytes=engine.peak_gpu_bytes(),
        hit_rate=hit_rates(counters),
        achieved_gb_s={
            path: None if nbytes is None else round(nbytes / seconds / GB, 3)
            for path, nbytes in moved.items()
        },
        generated_ids=[one.drawn for one in passes],
    )
