import numpy as np
import pytest
from support.engines import ask, ask_all, choose_lengths, reference_runner
from support.predictor import expected_predictor_logits
from support.tiny_models import TinyModel, load_model, quick_model, random_tokens

from headrace import LLM, RequestError
from headrace.checkpoint import open_checkpoint
from headrace.engine import Engine, load
from headrace.engine.requests import Request
from headrace.engine.speculative.draft_length import DraftLength
from headrace.engine.speculative.mtp import MtpDrafter
from headrace.engine.speculative.speculator import Speculator
from headrace.engine.step_plan import StepPlan
from headrace.planner import EngineArgs


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("mtp"), "qwen35moe", mtp_num_hidden_layers=1)


class WatchedDrafter(MtpDrafter):
    """Keeps the logits behind each first draft. Random weights draft badly, so it hands on the
    forced tokens instead, with none, one or both of them right."""

    def __init__(self, runner):
        super().__init__(runner)
        self.logits, self.widest, self._drafts = {}, 0, {}

    def start(self, counts):
        self._drafts, row = super().start(counts), -1
        for generation, span in zip(counts, self._started.spans, strict=True):
            row += span.length
            self.logits[tuple(generation.tokens)] = self._started.step.logits(row)
        self.widest = max(self.widest, len(counts))
        return self._drafts

    def finish(self):
        super().finish()
        for generation, drafts in self._drafts.items():
            truth = generation.request.forced[generation.generated_tokens :][: len(drafts)]
            drafts[:] = [token ^ (at == len(self.logits) % 3) for at, token in enumerate(truth)]


@pytest.mark.parametrize("host_layers", [None, 1])
def test_the_blocks_logits_match_transformers_layers(tiny, host_layers, monkeypatch):
    """Through passes, rejected drafts, plain steps, the prefix cache, batches and preemption."""
    choose_lengths(monkeypatch, *[3, 1, 2, 0, 2] * 3, *[0] * 10)
    tokens = random_tokens(190)
    expected = expected_predictor_logits(tiny, tokens)
    runner = reference_runner(
        load_model(tiny.gguf), host_layers, context=192, chunk=16, pass_tokens=32
    )
    drafter = WatchedDrafter(runner)

    def request(start, end, **options):
        return Request(tokens[:start], max_tokens=end - start, forced=tokens[start:end], **options)

    with Engine(runner, speculator=Speculator("auto", 3, drafter)) as engine:
        first = ask(engine, request(50, 80))
        resumed = ask(engine, request(83, 110))
        ask_all(engine, [request(3, 100, reuse=False), request(5, 140)])
        assert engine.status().totals.preemptions > 0
    assert 0 < first.stats.accepted_tokens < first.stats.drafted_tokens
    assert drafter.widest == 2
    assert resumed.stats.cached_tokens == 79
    errors = [
        np.linalg.norm(logits - expected[len(seen) - 2]) / np.linalg.norm(logits)
        for seen, logits in drafter.logits.items()
    ]
    assert len(errors) > 40
    assert np.quantile(errors, 0.9) < 0.01


@pytest.mark.parametrize("speculate", ["mtp", "auto"])
def test_replies_are_those_of_plain_decoding(tiny, speculate):
    replies = []
    for mode in ("off", speculate):
        with LLM(tiny.gguf, device="cpu", threads=1, context=256, speculate=mode) as llm:
            replies.append(llm.generate(random_tokens(40), max_tokens=40, ignore_eos=True))
    assert replies[1].token_ids == replies[0].token_ids
    assert replies[1].stats.drafted_tokens > 0


def test_auto_leaves_seeded_and_exact_replies_to_plain_steps(tiny, monkeypatch):
    choose_lengths(monkeypatch, 3, 0, 1)
    options = {"max_tokens": 12, "ignore_eos": True, "temperature": 1.0}
    with LLM(tiny.gguf, device="cpu", threads=1, context=256) as llm:
        assert llm.generate([1, 2], **options).stats.drafted_tokens
        assert not llm.generate([1, 2], seed=1, **options).stats.drafted_tokens
    with LLM(tiny.gguf, device="cpu", threads=1, context=256, exact=True) as llm:
        assert not llm.generate([1, 2], **options).stats.drafted_tokens


def test_every_sequence_of_a_full_batch_gets_every_draft(tiny, monkeypatch):
    choose_lengths(monkeypatch, 3)
    engine_args = EngineArgs("cpu", threads=1, context=1024, sequences=6)
    with load(open_checkpoint(tiny.gguf), engine_args) as engine:
        requests = [Request([first, 2], max_tokens=6) for first in range(6)]
        replies = ask_all(engine, requests, in_step=True)
    assert [reply.stats.drafted_tokens for reply in replies] == [3 + 2 + 1] * 6


def test_beside_a_gpu_steps_without_drafts_are_planned_ahead_and_timed(tiny, monkeypatch):
    choose_lengths(monkeypatch, *[0] * 20, 2)
    runner, log = reference_runner(load_model(tiny.gguf), 0, context=128), []
    for owner, name in ((runner.gpu, "write_caches"), (StepPlan, "of")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *of, m=method: log.append(m.__name__) or m(*of))
    timed = []
    monkeypatch.setattr(DraftLength, "record_step", lambda _, *step: timed.append(step[:3]))
    with Engine(runner, speculator=Speculator("auto", 3, MtpDrafter(runner))) as engine:
        ask(engine, Request([1], max_tokens=25, reuse=False))
    # After the first token, for every eight rows, and before drafting.
    assert log[:7] == ["of", "write_caches", "of", *["write_caches"] * 3, "of"]
    assert timed[:20] == [((1, 1), 0, [])] * 19 + [((1, 1), 2, [2])]


def test_a_batch_gets_the_drafts_that_each_sequence_gets_alone(tiny):
    runner = reference_runner(load_model(tiny.gguf), context=512)
    drafter, drafted = MtpDrafter(runner), {}
    start = drafter.start

    def noted(counts):
        drafts = start(counts)
        drafted.update({tuple(each.tokens): tokens for each, tokens in drafts.items()})
        return drafts

    drafter.start = noted
    requests = [Request(random_tokens(n, n), max_tokens=8, reuse=False) for n in (20, 30)]
    with Engine(runner, speculator=Speculator("mtp", 3, drafter)) as engine:
        ask_all(engine, requests, in_step=True)
        together = drafted.copy()
        drafted.clear()
        for request in requests:
            ask(engine, request)
    assert together == drafted and sum(len(drafts) == 2 for drafts in drafted.values()) > 6


def test_asking_for_a_missing_block_is_refused(tmp_path):
    with pytest.raises(RequestError, match="no MTP block"):
        LLM(quick_model(tmp_path, "llama"), device="cpu", speculate="mtp")
