#!/usr/bin/env python3
"""Decode speed under several ways of sampling, as a share of greedy's at the same batch size.

Every run is fed the same tokens whatever it draws, so that all of them use the same experts.
The mask stands for a grammar's work on the device; computing a real one is not timed.
"""

import argparse
from dataclasses import replace
from statistics import median
from threading import Semaphore

import numpy as np

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import parse_engine_options, tell
from headrace.engine import Engine, load
from headrace.engine.requests import Failed, Finished, Request, SamplingParams
from headrace.measure.tables import table

STREAMS = 1, 8, 32


class EveryOtherToken:
    def __init__(self, vocabulary: int) -> None:
        self._mask = np.full(vocabulary // 32 + 1, 0x55555555, np.uint32)

    def allowed(self) -> np.ndarray:
        return self._mask

    def advance(self, token: int) -> None:
        pass

    def fork(self) -> "EveryOtherToken":
        return self


def ways(vocabulary: int) -> dict[str, dict]:
    recommended = SamplingParams(1.0, top_k=20, top_p=0.95, presence_penalty=1.5)
    return {
        "Greedy": {},
        "Greedy again (null control)": {},
        "Top-k 20, top-p 0.95": {"sampling": replace(recommended, presence_penalty=0)},
        "The same with a presence penalty": {"sampling": recommended},
        "Top-p 0.95 alone": {"sampling": SamplingParams(1.0, top_p=0.95)},
        "Greedy under a mask": {"constraint": EveryOtherToken(vocabulary)},
        "Greedy with top-5 logprobs": {"logprobs": 5},
    }


def speed(engine: Engine, rows: list[list[int]], options: dict) -> float:
    endings, ended = [], Semaphore(0)

    def listen(event: object) -> None:
        if isinstance(event, Finished | Failed):
            endings.append(event)
            ended.release()

    requests = [
        Request(row[:1], max_tokens=len(row), forced=row, reuse=False, **options) for row in rows
    ]
    engine.submit_all([(request, listen) for request in requests], in_step=True)
    for _ in requests:
        ended.acquire()
    for ending in endings:
        if isinstance(ending, Failed):
            raise ending.error
    return sum(ending.stats.decode_tok_s for ending in endings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--options", default="", help="engine options, as one string")
    parser.add_argument("--tokens", type=int, default=40, help="in each reply")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engine_args = replace(parse_engine_options(args.options), sequences=max(STREAMS))
    with load(open_checkpoint(args.model), engine_args, tell) as engine:
        vocabulary = engine.model.vocabulary_size
        tokens = np.random.default_rng(0).integers(vocabulary, size=(max(STREAMS), args.tokens))
        rows = {name: [name] for name in ways(vocabulary)}
        for streams in STREAMS:
            fed = tokens[:streams].tolist()
            speed(engine, fed, {})  # warms the expert cache
            rounds = [
                {name: speed(engine, fed, way) for name, way in ways(vocabulary).items()}
                for _ in range(args.rounds)
            ]
            for name, row in rows.items():
                share = median(each[name] / each["Greedy"] for each in rounds)
                row.append(f"{median(each[name] for each in rounds):,.0f} ({share:.1%})")
    print(table(["Sampling, tok/s", *(f"{n} at once" for n in STREAMS)], list(rows.values())))


if __name__ == "__main__":
    main()
