"""The planner, the CUDA backend and the step loop together, against the same loop on the CPU."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from support.engines import ask, ask_all, choose_lengths, in_pairs
from support.families.deepseek import GLM
from support.forward import logit_error
from support.predictor import reference_predictor_logits
from support.tiny_models import quick_model, random_tokens

from headrace.backends.cuda.offload.slot_layout import full_bytes
from headrace.backends.sampling import adjusted_logits, draw_token, logprobs_of
from headrace.checkpoint import open_checkpoint
from headrace.engine import load
from headrace.engine.requests import Request, SamplingParams
from headrace.engine.sampling.sampler import Sampler
from headrace.experts.layout import full_slot_bytes
from headrace.models import build_model
from headrace.planner import EngineArgs, make_plan, probe_machine
from headrace.planner.needs import experts_of
from headrace.platform.gpus import Gpu, find_gpu
from headrace.sizes import GIB

BOUND = 0.03
TOKENS = random_tokens(140)
ON_CPU = EngineArgs(device="cpu", threads=1, context=192, chunk=32, sequences=2, speculate="off")
ON_GPU = replace(ON_CPU, device="cuda", cpu_share=0.0)


@pytest.fixture(
    autouse=True,
    params=[
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("emulated", marks=pytest.mark.slow),
    ],
)
def device(request, monkeypatch):
    if request.param == "emulated":
        from support.late_device import LateDevice

        gpu = Gpu("an emulated GPU", 8 * GIB, 8 * GIB, (9, 0), None)
        monkeypatch.setattr("headrace.planner.machine.find_gpu", lambda ordinal: gpu)
        monkeypatch.setattr("headrace.backends.cuda.runtime.driver.Device", LateDevice)
    elif (gpu := find_gpu()) is None or gpu.problem:
        pytest.skip(f"no usable GPU: {gpu.problem}" if gpu else "no GPU")


@pytest.fixture(scope="module")
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    if (name := getattr(request, "param", "qwen35moe")) == "glm":
        return open_checkpoint(quick_model(folder, "deepseek2", **GLM))
    if name != "qwen35moe":
        return open_checkpoint(quick_model(folder, name))
    return open_checkpoint(quick_model(folder, num_hidden_layers=2, mtp_num_hidden_layers=1))


@pytest.fixture(scope="module")
def expected(checkpoint):
    with load(checkpoint, ON_CPU) as engine:
        return engine.logits(TOKENS)


def forced(start, end, **options):
    reply = TOKENS[start:end]
    return Request(TOKENS[:start], max_tokens=len(reply), forced=reply, keep_logits=True, **options)


def error(reply, expected):
    logits = np.stack([token.logits for token in reply.tokens])
    return logit_error(logits, expected[reply.stats.prompt_tokens - 1 :][: len(logits)])


@pytest.mark.parametrize(
    ("checkpoint", "kv_type"),
    [("qwen35moe", "q8"), *((name, "f16") for name in ("qwen35moe", "qwen4exp", "gemma4"))],
    indirect=["checkpoint"],
)
def test_prefix_reuse_and_preemption(checkpoint, expected, kv_type):
    with load(checkpoint, replace(ON_GPU, kv_type=kv_type)) as engine:
        replies = [ask(engine, forced(50, 54, snapshots=[41])), ask(engine, forced(46, 50))]
        replies += ask_all(engine, [forced(58, 68, reuse=False), forced(60, 70)], in_step=True)
        assert engine.status().totals.preemptions > 0
    assert replies[1].stats.cached_tokens == 41
    assert max(error(reply, expected) for reply in replies) < BOUND


@pytest.mark.parametrize(
    ("checkpoint", "lengths"),
    [("qwen35moe", [7]), ("qwen4exp", [7]), ("gemma4", [2, 3, 2])],
    indirect=["checkpoint"],
)
def test_only_a_window_cuts_a_short_turn_at_its_snapshots(checkpoint, expected, lengths):
    with load(checkpoint, replace(ON_GPU, spare_states=8)) as engine:
        ask(engine, forced(20, 21))
        steps = engine.runner.start_step = Mock(wraps=engine.runner.start_step)
        replies = [ask(engine, forced(27, 28, snapshots=[22, 25]))]
        assert [call.args[0][0].length for call in steps.call_args_list] == lengths
        replies += [ask(engine, forced(start, start + 2)) for start in (23, 26, 28)]
    assert [reply.stats.cached_tokens for reply in replies] == [20, 22, 25, 27]
    assert max(error(reply, expected) for reply in replies) < BOUND


def test_snapshots_come_back_from_ram_and_from_disk(checkpoint, expected, tmp_path):
    engine_args = replace(ON_GPU, sequences=1, context=640, prompt_cache=tmp_path)
    with load(checkpoint, engine_args) as engine:
        ask(engine, forced(40, 41))
        for first in range(3):  # these take every slot of the GPU
            ask(engine, Request([first] * 18, max_tokens=2))
        from_ram = ask(engine, forced(42, 45))
        first = ask(engine, forced(70, 73))
    with load(checkpoint, engine_args) as engine:
        from_disk = ask(engine, forced(70, 73))
    assert (from_ram.stats.cached_tokens, from_disk.stats.cached_tokens) == (40, 69)
    assert max(error(from_ram, expected), error(from_disk, expected)) < BOUND
    assert from_disk.tokens[0].logits == pytest.approx(first.tokens[0].logits, abs=1e-4)


def test_a_gpu_that_is_named_twice_gives_its_own_logits(tmp_path):
    sizes = {"num_hidden_layers": 2, "mtp_num_hidden_layers": 1, "num_experts": 64}
    checkpoint = open_checkpoint(quick_model(tmp_path, **sizes))
    one = replace(ON_GPU, exact=True, speculate="mtp", spare_states=2, prompt_cache=tmp_path)
    two = replace(one, device="cuda:0,cuda:0")

    def run(engine_args):
        with load(checkpoint, engine_args) as engine:
            replies = [ask(engine, forced(100, 103, reuse=False)), ask(engine, forced(70, 71))]
            logits = [token.logits for token in replies[0].tokens]
            return logits, replies[1].stats, engine.plan, engine.status().counters

    expected, *_ = run(one)
    logits, stats, plan, _ = run(two)
    assert [gpu.layers for gpu in plan.gpus] == [1, 1] and plan.capacity.pass_tokens == 32
    assert np.array_equal(logits, expected) and stats.cached_tokens == 69
    two = replace(two, spare_states=0)
    whole = make_plan(build_model(checkpoint), probe_machine(two), two)
    logits, *_, counters = run(replace(two, vram=tuple(g.account.planned - 1 for g in whole.gpus)))
    assert np.array_equal(logits, expected) and counters.link_bytes


def test_a_long_context_lends_its_pages_to_experts_and_changes_no_logit(tmp_path):
    checkpoint = open_checkpoint(quick_model(tmp_path, num_hidden_layers=2, num_experts=128))
    whole = replace(ON_GPU, exact=True, context=1024, spare_states=0)
    needs = make_plan(build_model(checkpoint), probe_machine(whole), whole).vram.footprint

    def run(engine_args):
        with load(checkpoint, engine_args) as engine:
            requests = forced(62, 66, reuse=False), forced(20, 22), forced(62, 66, reuse=False)
            logits = [token.logits for each in requests for token in ask(engine, each).tokens]
            return logits, engine.runner.gpu.borrows_pages

    logits, borrows = run(replace(whole, vram=needs.fixed + needs.least_slot_bytes))
    assert borrows and np.array_equal(logits, run(whole)[0])


def mixed_requests(checkpoint):
    """The prompts repeat themselves, and the bias makes the replies do so too."""
    few = dict.fromkeys(range(4, 7), 30.0)
    prompt = [4, 5, 6, 4, 6, 5, 5, 4, 4, 6, 6] * 2
    penalised = SamplingParams(0.8, 20, 0.95, presence_penalty=1.5, logit_bias=few, seed=1)
    options = {"max_tokens": 10, "reuse": False}
    return [
        Request(prompt, penalised, logprobs=3, **options),
        Request(prompt, SamplingParams(logit_bias=few), constraint=in_pairs(checkpoint), **options),
        Request(TOKENS[:9], SamplingParams(0.8, top_p=0.6, seed=2), logprobs=0, **options),
    ]


@pytest.mark.parametrize("speculate", ["off", "lookup"])
def test_a_mixed_batch_draws_what_the_plain_sampler_would(checkpoint, speculate):
    engine_args = replace(ON_GPU, sequences=3, speculate=speculate, spare_states=8)
    with load(checkpoint, engine_args) as engine:
        replies = ask_all(engine, mixed_requests(checkpoint))
        assert (engine.status().totals.drafted_tokens > 0) == (speculate != "off")
        # Kept logits rule out planning ahead, so these replies come about in another way.
        kept = ask_all(
            engine, [replace(each, keep_logits=True) for each in mixed_requests(checkpoint)]
        )
    for request, reply, witness in zip(mixed_requests(checkpoint), replies, kept, strict=True):
        sampler = Sampler(request, request.prompt)
        for index, (token, twin) in enumerate(zip(reply.tokens, witness.tokens, strict=True)):
            logits = adjusted_logits(twin.logits, *sampler.adjustments(0, ()))
            assert token.id == twin.id == draw_token(logits, sampler.draw(index))
            if request.logprobs is not None:
                expected = logprobs_of(twin.logits, token.id, request.logprobs)
                assert token.logprobs.logprob == pytest.approx(expected.logprob, abs=1e-3)
                np.testing.assert_allclose(token.logprobs.top, expected.top, atol=1e-3)
            sampler.advance(token.id)


@pytest.mark.parametrize(
    ("checkpoint", "gpus"),
    [("qwen35moe", "cuda"), ("qwen35moe", "cuda:0,cuda:0"), ("glm", "cuda")],
    indirect=["checkpoint"],
)
def test_rejected_drafts_leave_no_trace(checkpoint, gpus, expected, monkeypatch):
    """Nor do plain steps, behind which the block catches up."""
    choose_lengths(monkeypatch, 0, 0, 0, 0, 2, 3, 1, 2, 2, 3)
    with load(checkpoint, replace(ON_GPU, device=gpus, speculate="auto")) as engine:
        mtp, drafted = engine.speculator.mtp, {}
        finish = mtp.finish

        def partly_right():
            ((generation, drafts),) = mtp._started.drafts.items()
            finish()
            position = len(generation.tokens)
            drafted[position] = drafts[0]
            right = TOKENS[position : position + len(drafts)]
            drafts[:] = [token ^ (i == len(drafted) % 3) for i, token in enumerate(right)]

        mtp.finish = partly_right
        reply = ask(engine, forced(55, 75))
    assert 0 < reply.stats.accepted_tokens < reply.stats.drafted_tokens
    assert error(reply, expected) < BOUND
    guesses = reference_predictor_logits(engine.model, TOKENS[:75]).argmax(axis=1)
    assert np.mean([guesses[at - 2] == token for at, token in drafted.items()]) > 0.7


@pytest.mark.parametrize(("gpus", "cpu_share"), [("cuda", 0.5), ("cuda:0,cuda:0", 0.0)])
def test_drafts_go_on_beside_a_prompt_with_every_tier_short(tmp_path, monkeypatch, gpus, cpu_share):
    """Layers stream from RAM slots, pages hold experts, and the block catches up in between."""
    choose_lengths(monkeypatch, 0, 0, 2, 0, 1)
    monkeypatch.setattr("headrace.backends.cuda.ops.moe.routing.STREAMING_LENGTH", 1)
    sizes = {"num_hidden_layers": 6, "mtp_num_hidden_layers": 1, "num_experts": 32}
    checkpoint = open_checkpoint(quick_model(tmp_path, full_attention_interval=2, **sizes))
    engine_args = replace(ON_GPU, device=gpus, cpu_share=cpu_share, speculate="auto", context=512)

    def short_of_experts(*arguments):
        plan = make_plan(*arguments)
        stages = [plan.stages[0]]
        for gpu in plan.gpus:
            every = full_bytes(gpu.placement.moes)
            placement = replace(gpu.placement, slot_bytes=gpu.placement.slot_bytes - every // 5)
            in_ram = full_slot_bytes(experts_of(placement)) // 2
            stages.append(replace(gpu, placement=placement, host_slot_bytes=in_ram))
        return replace(plan, stages=tuple(stages))

    with load(checkpoint, ON_CPU) as engine:
        expected = engine.logits(TOKENS)
    monkeypatch.setattr("headrace.engine.loading.make_plan", short_of_experts)
    with load(checkpoint, engine_args) as engine:
        replies = ask_all(engine, [forced(3, 13), forced(63, 66, reuse=False)])
        for gpu in engine.runner.gpus:
            assert gpu.borrows_pages and gpu.slots.stream and gpu.counters().disk_reads
    assert replies[0].stats.drafted_tokens
    assert max(error(reply, expected) for reply in replies) < BOUND
