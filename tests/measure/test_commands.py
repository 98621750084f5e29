"""bench, profile and compare on real engines."""

import json
import pickle
import subprocess
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from support.evidence import CALM, Machine, simulated_comparison, with_cases
from support.scripted import ScriptedEngine
from support.tiny_models import quick_model

from headrace.checkpoint import open_checkpoint
from headrace.cli.evidence import parse_counts
from headrace.errors import RequestError
from headrace.measure.bench import bench
from headrace.measure.compare import runner
from headrace.measure.controls import disturbance, watch
from headrace.measure.divergence import kl_divergence
from headrace.measure.profile import KERNEL_STEPS, profile
from headrace.measure.schedule import Slot
from headrace.measure.stopwatch import Lap, Stopwatch
from headrace.measure.timing import run_pass
from headrace.measure.verify import verify
from headrace.measure.workload import Workload
from headrace.platform.memory import ProcessMemory
from headrace.text.loading import load_text

CPU = "--device cpu --threads 1 --context 512"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return quick_model(tmp_path_factory.mktemp("model"), "qwen35moe")


def counting_engine(**settings):
    return ScriptedEngine(lambda prompt: range(prompt[-1] + 1, prompt[-1] + 9), 20000, **settings)


def test_prompts_start_where_the_peer_starts_them():
    with counting_engine() as engine:
        result = bench(engine, Workload(20, 3, sequences=2), repeats=2)
    starts = [1024, 2424, 5724, 7124]
    assert [request.prompt for request in engine.requests] == [[*range(s, s + 20)] for s in starts]
    generated = [ids for repeat in result.generated_ids for ids in repeat]
    assert generated == [[*range(start + 20, start + 24)] for start in starts]
    assert [len(spans) for spans in engine.backend.steps] == [2] * 8
    assert result.hit_rate is None and result.peak_vram_bytes is None


@pytest.mark.parametrize(
    "measure",
    [
        lambda engine, work: run_pass(engine, work, work.ids(0, 20000)),
        lambda engine, work: bench(engine, work, repeats=1),
        lambda engine, work: profile(engine, Stopwatch(), work),
    ],
    ids=["pass", "bench", "profile"],
)
def test_a_model_that_repeats_itself_is_still_fed_the_count(measure):
    with counting_engine() as engine:
        seen = []
        engine.backend.logits_after = lambda history: seen.append(history) or np.eye(9)[0]
        measure(engine, Workload(2, 3))
    assert seen[-1] == [1024, 1025, 1026, 1027, 1028]


def test_bench_reports_what_was_drawn_and_not_what_was_fed():
    with counting_engine() as engine:
        engine.backend.logits_after = lambda history: np.eye(9)[0]
        assert bench(engine, Workload(2, 2), repeats=1).generated_ids == [[[0, 0, 0]]]


@pytest.mark.parametrize("workload", [Workload(200, 3, 2), Workload(100, 3, 2)], ids=str)
def test_sequences_that_would_take_turns_are_refused(workload):
    with counting_engine(context=256) as engine, pytest.raises(RequestError, match="--context"):
        bench(engine, workload, repeats=1)


def test_bench_prints_one_json_object(headrace, model):
    work = ["--prompt", 40, "--decode", 5, "--sequences", 2, "--repeats", 2, "--first-id", 7]
    status, output, _ = headrace("bench", model, *work, *CPU.split(), "--json")
    result = json.loads(output)
    assert status == 0 and np.shape(result["generated_ids"]) == (2, 2, 6)
    assert len(result["prefill_tok_s"]) == len(result["decode_tok_s"]) == 2
    assert result["peak_ram_bytes"] > 1 << 20 and result["peak_vram_bytes"] is None
    assert sum(result["hit_rate"].values()) == pytest.approx(1, abs=1e-3)
    assert result["achieved_gb_s"]["weights"] > 0 and result["achieved_gb_s"]["link"] is None


def test_bench_samples_as_asked_and_times_an_append(headrace, model):
    def bench(*options):
        work = "--prompt", 200, "--decode", 8, "--repeats", 2, *CPU.split(), "--json"
        return json.loads(headrace("bench", model, *work, *options)[1])

    greedy, sampled = bench(), bench("--sampling", "temperature=5", "--logprobs", 2, "--append", 3)
    assert sampled["generated_ids"] != greedy["generated_ids"]
    assert greedy["append_s"] == [] and len(sampled["append_s"]) == 2
    assert min(sampled["append_s"]) < 200 / max(sampled["prefill_tok_s"])


def test_bench_holds_replies_to_one_document_after_another(headrace, model):
    work = "--prompt", 8, "--decode", 40, "--repeats", 1, "--sequences", 2, *CPU.split(), "--json"
    output = headrace("bench", model, *work, "--json-schema", '{"enum": [71, 82]}')[1]
    text = load_text(open_checkpoint(model))
    for ids in json.loads(output)["generated_ids"][0]:
        runs = groupby(ids, text.stop_ids.__contains__)
        *whole, _ = (text.tokenizer.decode([*run]) for is_stop, run in runs if not is_stop)
        assert len(whole) > 3 and set(map(json.loads, whole)) <= {71, 82}


def test_bench_counts_drafts_and_the_steps_that_they_save(headrace, model):
    work = "--prompt", 8, "--decode", 40, "--repeats", 1, *CPU.split(), "--speculate", "lookup"
    work += "--json-schema", '{"const": 7}'
    result = json.loads(headrace("bench", model, *work, "--json")[1])
    (drafted,), (accepted,) = result["drafted_tokens"], result["accepted_tokens"]
    assert 20 < accepted <= drafted and result["decode_steps"] == [40 - accepted]
    assert f"{accepted}/{drafted}" in headrace("bench", model, *work)[1]


def test_the_bench_table_says_what_was_not_measured(headrace, model):
    _, output, _ = headrace("bench", model, "--prompt", 8, "--decode", 2, *CPU.split())
    assert "not measured" in next(line for line in output.splitlines() if "Peak GPU" in line)


def test_profile_parts_add_up_to_the_step(headrace, model):
    arguments = "profile", model, "--prompt", 40, "--decode", 8, *CPU.split()
    result = json.loads(headrace(*arguments, "--json")[1])
    parts = {part["label"]: part for part in result["parts"]}
    assert sum(part["seconds"] for part in parts.values()) == pytest.approx(result["step_seconds"])
    assert 0 < parts["remainder"]["seconds"] < result["step_seconds"]
    for label in ("attention", "delta rule", "router and experts", "head"):
        assert parts[label]["seconds"] > 0 and parts[label]["nbytes"] > 0
    assert "wait" in {part["kind"] for part in parts.values()}
    assert "measured step" in headrace(*arguments)[1]


def test_a_gpu_is_profiled_by_kernel_after_the_measured_steps():
    with counting_engine(delay=0.002) as engine:
        profiled = []

        def profile_step(run):
            run()
            profiled.append(engine.backend.steps[-1][0].start)
            return [Lap("matvec", 1e-6, 100), Lap("matvec", 2e-6, 50), Lap("transfer", 1e-6)]

        engine.backend.profile_step = profile_step
        stopwatch = Stopwatch()
        engine.runner.gpu = stopwatch.wrap(engine.backend)
        engine.runner.stages[0] = engine.runner.gpu, engine.runner.stages[0][1]
        result = profile(engine, stopwatch, Workload(20, 4))
    assert profiled == list(range(24, 24 + KERNEL_STEPS))
    assert [(part.label, part.kind, part.nbytes) for part in result.parts] == [
        ("matvec", "operation", 150),
        ("transfer", "transfer", None),
        ("remainder", "remainder", None),
    ]
    matvec, transfer, remainder = (part.seconds for part in result.parts)
    assert (matvec, transfer) == pytest.approx([3e-6 / result.kernel_ratio, matvec / 3])
    assert matvec + transfer >= engine.delay and 0 < remainder < result.step_seconds - engine.delay


@pytest.fixture
def compare(headrace, model, tmp_path, monkeypatch):
    # Other tests may be running, and their load would rightly void every run.
    monkeypatch.setattr(runner, "watch", lambda action, owns_the_work: (action(), CALM))

    def run(b, *more):
        work = ["--prompt", "8,70", "--decode", 3, "--pairs", 4, "--out", tmp_path]
        status, _, _ = headrace("compare", model, "--a", CPU, "--b", f"{CPU} {b}", *work, *more)
        return status, verify(tmp_path)

    return run


def test_compare_runs_balanced_pairs_within_a_tolerance(compare, headrace, tmp_path):
    status, summary = compare("--kv-type q8", "--kl-tolerance", 0.05)
    assert status == 0 == headrace("verify", tmp_path)[0]
    assert all(0 < check.mean_kl < 0.05 and check.tokens_compared == 4 for check in summary.checks)
    assert summary.tie_margin == 0.01
    runs = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("runs/*"))]
    assert "".join(run["slot"]["arm"] for run in runs) == "AB" + "ABBA" * 2
    unmeasured = {f.metric.name for f in summary.findings if f.verdict == "not measured"}
    assert unmeasured == {"peak GPU memory"}


def test_arms_that_round_differently_fail_the_gate_and_keep_their_runs(compare, headrace, tmp_path):
    status, summary = compare("--kv-type q8")
    assert status == 2 == headrace("verify", tmp_path)[0]
    assert "logits differ" in summary.problems[0] and len(list(tmp_path.glob("runs/*"))) == 2


def test_a_refused_budget_is_a_failed_run(compare):
    status, summary = compare("--ram 1MiB")
    assert status == 2 and "run 1 (B, check) failed" in summary.problems[0]


def test_a_worker_found_in_swap_voids_its_run(tmp_path, monkeypatch):
    def swapped_worker(command, **options):
        seen = Machine(simulated_comparison()).run(Slot("A", "timed"))
        seen = with_cases(seen, memory=ProcessMemory(4, 2, 2, 0, swapped=4096))
        Path(command[-1]).write_bytes(pickle.dumps(seen.observation))
        return subprocess.CompletedProcess(command, 0, b"")

    monkeypatch.setattr(runner, "watch", lambda action, owns_the_work: (action(), CALM))
    monkeypatch.setattr(runner.subprocess, "run", swapped_worker)
    run, _ = runner._run_process(Slot("A", "timed"), None, tmp_path)
    assert "of the process was in swap" in disturbance(run.controls)


def test_watch_sees_swapping_and_outside_load(monkeypatch):
    traffic, busy = iter([0, 4096_000]), iter([0.0, 1000.0])
    monkeypatch.setattr("headrace.measure.controls.swap_traffic_bytes", lambda: next(traffic))
    monkeypatch.setattr("headrace.measure.controls.busy_seconds", lambda: next(busy))
    _, controls = watch(lambda: None, owns_the_work=True)
    assert controls.machine_swap_traffic_bytes == 4096_000 and controls.outside_cores > 1000
    assert controls.memory_gb_s_before > 0


def test_kl_divergence_of_two_coins():
    fair, biased = np.log(np.float32([[0.5, 0.5], [0.9, 0.1]]))
    assert kl_divergence(fair + 100, biased) == pytest.approx(np.log(5 / 3), rel=1e-4)


def test_counts_are_read_as_typed():
    assert parse_counts("--prompt", "16K, 512,1k") == [512, 1024, 16384]
    for text in ("1,024", "", "0", "1.5", "-1"):
        with pytest.raises(RequestError, match="--prompt"):
            parse_counts("--prompt", text)
