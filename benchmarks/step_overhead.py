"""Host time between one step's tokens arriving and the next step starting, when a GPU is idle.

    python benchmarks/step_overhead.py MODEL [engine options]

Only the engine's own work and the embedding lookup fall in that gap, on any device.
"""

import statistics
from dataclasses import replace
from queue import SimpleQueue
from time import perf_counter

import typer

from headrace.checkpoint import open_checkpoint
from headrace.cli.options import ModelArgument, tell, with_engine_options
from headrace.engine import load
from headrace.engine.requests import Failed, Finished, Request, SamplingParams
from headrace.planner import EngineArgs

BATCHES = (1, 8, 32)


class TimedBackend:
    def __init__(self, backend, gaps):
        self._backend = backend
        self._gaps = gaps
        self._step = None
        self._arrived = None

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def start_step(self, *arguments):
        if self._arrived is not None:
            self._gaps.append(perf_counter() - self._arrived)
        self._step = self._backend.start_step(*arguments)
        return self

    @property
    def sampler(self):
        return self._step.sampler

    def tokens(self):
        tokens = self._step.tokens()
        self._arrived = perf_counter()
        return tokens


@with_engine_options
def main(model: ModelArgument, engine_args: EngineArgs, steps: int = 60) -> None:
    gaps, events = [], SimpleQueue()
    engine_args = replace(engine_args, sequences=max(BATCHES), speculate="off")
    checkpoint = open_checkpoint(model)
    with load(
        checkpoint, engine_args, tell, wrap=lambda inner: TimedBackend(inner, gaps)
    ) as engine:
        for sequences in BATCHES:
            gaps.clear()
            sampling = SamplingParams(temperature=0.7, top_k=20)
            requests = [Request([n], sampling, steps, reuse=False) for n in range(sequences)]
            endings = SimpleQueue()

            def listen(event, endings=endings):
                (endings if isinstance(event, Finished | Failed) else events).put(event)

            engine.submit_all((request, listen) for request in requests)
            for _ in requests:
                if isinstance(ending := endings.get(), Failed):
                    raise ending.error
            print(f"{sequences:2} sequences: {statistics.median(gaps) * 1e6:.0f} us between steps")


if __name__ == "__main__":
    typer.run(main)
