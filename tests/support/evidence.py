"""Simulated comparisons: raw runs with chosen noise and effects, and bundles made from them."""

import hashlib
import json
import random
from dataclasses import replace

from headrace.experts.counters import TierCounters
from headrace.measure.compare.judge import Comparison
from headrace.measure.compare.observation import CaseResult, Observation, Trace, hash_ids
from headrace.measure.compare.records import ComparePlan, CompareRun, CompareTokens
from headrace.measure.controls import Controls
from headrace.measure.environment import Fingerprint
from headrace.measure.experiment import carry_out
from headrace.measure.timing import Timing
from headrace.measure.workload import Workload
from headrace.platform.memory import ProcessMemory

CALM = Controls(1.0, 8, 0.05, 0, 0, 10.0, 10.2)
MODEL = Fingerprint("tiny.gguf", 1 << 20, "ab" * 32)


def simulated_comparison(prompts=(16, 64), pairs=8, kl_tolerance=None, tie_margin=0.0):
    cases = [Workload(prompt, 2) for prompt in prompts]
    plan = ComparePlan(
        MODEL, "--chunk 8", "--chunk 16", cases, cases[0], pairs, kl_tolerance, tie_margin
    )
    return Comparison(plan, CompareTokens([c.ids(0, 256) for c in cases], cases[0].ids(1, 256)))


class Machine:
    """Every figure gets its own log-normal `noise`, and grows by `drift` with every run.

    B's decoding takes `effect` times as long as A's.
    """

    def __init__(self, comparison, seed=0, noise=0.02, effect=1.0, drift=0.0):
        self.comparison, self.noise, self.effect, self.drift = comparison, noise, effect, drift
        self.random = random.Random(seed)
        self.made = 0

    def around(self, value):
        return value * (1 + self.drift) ** self.made * self.random.lognormvariate(0, self.noise)

    def run(self, slot):
        self.made += 1
        cases = [self._case(slot) for _ in self.comparison.plan.cases]
        return CompareRun(slot, CALM, None, Observation(self.around(3), cases))

    def runs(self):
        return [self.run(slot) for slot in self.comparison.slots()]

    def _case(self, slot):
        prefill, decode = self.around(1), self.around(self.effect if slot.arm == "B" else 1)
        ends = [prefill, prefill + decode / 2, prefill + decode]
        ids = [[5, 6, 7]]
        divergences = [[0.0] * 3] if slot.arm == "B" else None
        return CaseResult(
            Timing(ends, TierCounters(), TierCounters(ram_hits=4)),
            peak_ram_bytes=round(self.around(2e9)),
            peak_gpu_bytes=round(self.around(8e9)),
            memory=ProcessMemory(4, 2, 2, 0, 0),
            argmax_hash=hash_ids(ids),
            trace=Trace(ids, [["a", "b", "c"]], divergences) if slot.stage == "check" else None,
        )


def with_cases(run, **changes):
    cases = [replace(case, **changes) for case in run.observation.cases]
    return replace(run, observation=replace(run.observation, cases=cases))


def write_comparison(folder, alter=lambda number, run: run, tie_margin=0.0, **settings):
    comparison = simulated_comparison(tie_margin=tie_margin)
    machine = Machine(comparison, **settings)

    def make_run(slot):
        return alter(machine.made, machine.run(slot)), "a log line\n"

    return carry_out(comparison, make_run, folder, tell=lambda line: None)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def rehash(folder):
    """What someone covering up an edit would do."""
    files = [path for path in folder.rglob("*.*") if path.name != "manifest.json"]
    hashes = {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    }
    edit_json(folder / "manifest.json", lambda manifest: manifest.update(sha256=hashes))
