"""What a long prompt's prefill costs other requests.

    python -m benchmarks.engine.beside_a_prompt MODEL [engine options]

Short prompts arrive one after another, alone and then beside the long one. So does one stream.
"""

import time
from dataclasses import replace
from itertools import count, pairwise
from queue import SimpleQueue
from statistics import median

import numpy as np
import typer

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import ModelArgument, tell, with_engine_options
from headrace.engine import Engine, load
from headrace.engine.requests import Finished, Request, Token
from headrace.measure.tables import figure, table
from headrace.planner import EngineArgs

ROUNDS = 7
STREAMED = 100


def request(engine: Engine, seed: int, prompt: int, reply: int = 1) -> Request:
    ids = np.random.default_rng(seed).integers(engine.model.vocabulary_size, size=prompt)
    return Request(ids.tolist(), max_tokens=reply, reuse=False)


def token_times(engine: Engine, asked: Request) -> list[float]:
    started = time.perf_counter()
    return [event.time - started for event in engine.stream(asked) if isinstance(event, Token)]


def beside(engine: Engine, long: Request | None, asked: Request, delay: float) -> list[float]:
    if not long:
        return token_times(engine, asked)
    events = SimpleQueue()
    ticket = engine.submit(long, events.put)
    time.sleep(delay)
    times = token_times(engine, asked)
    ticket.cancel()
    while not isinstance(ending := events.get(), Finished):
        pass
    if ending.reason != "cancelled":
        raise typer.BadParameter("The long prompt ended first; give a larger --long.")
    return times


@with_engine_options
def main(model: ModelArgument, engine_args: EngineArgs, long: int = 3000, short: int = 37) -> None:
    rows, seeds = [], count()
    with load(open_checkpoint(model), replace(engine_args, sequences=2), tell) as engine:
        token_times(engine, request(engine, next(seeds), 512))  # warms the expert cache
        for name, tokens in (("Alone", 0), (f"Beside {long:,} tokens", long)):

            def times(reply: int, delay: float, tokens: int = tokens) -> list[float]:
                other = request(engine, next(seeds), tokens) if tokens else None
                return beside(engine, other, request(engine, next(seeds), short, reply), delay)

            # The delays differ, so that arrivals fall anywhere in a chunk.
            firsts = [times(1, 0.1 + 0.013 * index)[0] for index in range(ROUNDS)]
            gaps = [after - before for before, after in pairwise(times(STREAMED, 0.1))]
            seconds = median(firsts), max(firsts), median(gaps), np.percentile(gaps, 99)
            rows.append((name, *(figure(1000 * each) for each in seconds)))
    print(table(("ms", "First token", "At worst", "Gap between tokens", "p99"), rows))


if __name__ == "__main__":
    typer.run(main)
