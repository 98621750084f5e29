"""This checkout's engine, timed as `headrace bench` times it."""

import shlex
from dataclasses import replace
from typing import Any

from benchmarks.speed.jobs import Job, Task, as_flags
from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import Engine, load
from headrace.engine.requests import SamplingParams
from headrace.experts.counters import TierCounters
from headrace.measure.bench import warm
from headrace.measure.timing import run_pass, seconds_to_append, seconds_to_first_token
from headrace.measure.traffic import GB, hit_rates
from headrace.measure.workload import Workload
from headrace.platform.memory import peak_resident_bytes


def measure(engine: Engine, task: Task) -> dict[str, Any]:
    row = task.row
    if row.append:
        return {"append_s": [seconds_to_append(engine, *chat) for chat in task.chats()]}
    work, sampling = (
        Workload(row.prompt, row.decode, row.sequences),
        SamplingParams(**task.sampling),
    )
    passes = [run_pass(engine, work, ids, sampling=sampling) for ids in task.ids]
    timings = [one.timing for one in passes]
    drafted = sum(one.drafted_tokens for one in warm(passes))
    accepted = sum(one.accepted_tokens for one in warm(passes))
    prefills = [(one.counters_at_decode_start.link_bytes, one.prefill_s) for one in warm(timings)]
    linked, seconds = map(sum, zip(*prefills, strict=True))
    return {
        "prefill_tok_s": [row.sequences * row.prompt / one.prefill_s for one in timings],
        "decode_tok_s": [row.sequences * row.decode / one.decode_s for one in timings],
        "hit_rate": hit_rates(sum((one.decode_counters for one in warm(timings)), TierCounters())),
        "acceptance": accepted / drafted if drafted else None,
        "link_gb_s": linked / seconds / GB or None,
        "walked_ids_in_order": task.walked([one.drawn for one in passes]),
    }


def main() -> None:
    job = Job.read()
    engine_args = parse_engine_options(f"{shlex.join(as_flags(job.options))} {job.more_options}")
    engine_args = replace(engine_args, sequences=job.sequences)
    with load(open_checkpoint(job.path), engine_args, tell) as engine:
        startup_s = seconds_to_first_token(engine)
        for task in job.tasks:
            task.answer(
                **measure(engine, task),
                startup_s=startup_s,
                peak_ram_bytes=peak_resident_bytes(),
                peak_vram_bytes=engine.peak_gpu_bytes(),
            )


if __name__ == "__main__":
    main()
