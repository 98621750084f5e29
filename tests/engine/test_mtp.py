import numpy as np
import pytest
from support.engines import ask, ask_all, reference_runner
from support.predictor import expected_predictor_logits
from support.tiny_models import TinyModel, load_model, quick_model, random_tokens

from headrace import LLM, RequestError
from headrace.engine import Engine
from headrace.engine.requests import Request
from headrace.engine.speculative.mtp import MtpDrafter
from headrace.engine.speculative.speculator import Speculator


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("mtp"), "qwen35moe", mtp_num_hidden_layers=1)


class WatchedDrafter(MtpDrafter):
    """Keeps the logits behind each first draft. Random weights draft badly, so it hands on the
    forced tokens instead, with none, one or both of them right."""

    def __init__(self, runner):
        super().__init__(runner)
        self.logits, self.widest = {}, 0

    def _start(self, batch):
        step, row = super()._start(batch), -1
        for generation, start, _, tokens in batch:
            row += len(tokens)
            if start + len(tokens) == generation.computed == len(generation.tokens) - 1:
                self.logits[tuple(generation.tokens)] = step.logits(row)
        self.widest = max(self.widest, len(batch))
        return step

    def draft(self, counts):
        def partly_right(generation, count):
            truth = generation.request.forced[generation.generated_tokens :][:count]
            return [token ^ (index == len(self.logits) % 3) for index, token in enumerate(truth)]

        drafted = super().draft(counts)
        return {each: partly_right(each, len(drafts)) for each, drafts in drafted.items()}


@pytest.mark.parametrize("host_layers", [None, 1])
def test_the_blocks_logits_match_transformers_layers(tiny, host_layers):
    """Through windows, rejected drafts, the prefix cache, batches and preemption."""
    tokens = random_tokens(190)
    expected = expected_predictor_logits(tiny, tokens)
    runner = reference_runner(
        load_model(tiny.gguf), host_layers, context=192, chunk=16, pass_tokens=32
    )
    drafter = WatchedDrafter(runner)

    def request(start, end, **options):
        return Request(tokens[:start], max_tokens=end - start, forced=tokens[start:end], **options)

    with Engine(runner, speculator=Speculator("mtp", 3, drafter)) as engine:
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


def test_a_batch_gets_the_drafts_that_each_sequence_gets_alone(tiny):
    runner = reference_runner(load_model(tiny.gguf), context=512)
    drafter, drafted = MtpDrafter(runner), {}
    draft = drafter.draft

    def noted(counts):
        drafts = draft(counts)
        drafted.update({tuple(each.tokens): tokens for each, tokens in drafts.items()})
        return drafts

    drafter.draft = noted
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
