"""The indexer, sparse attention, streams and n-grams on the GPU, against the reference."""

from contextlib import ExitStack

import numpy as np
import pytest
from support.cpu import cpu_backend
from support.cuda import gpu_runner
from support.forward import (
    logit_error,
    prefill,
    reference_logits,
    runner_on,
    span_of,
    step,
    token_errors,
    whole_placement,
)
from support.predictor import reference_predictor_logits
from support.real_sizes import FLASH_NEXT
from support.tiny_models import TinyModel, load_model, random_tokens

from headrace.backends.sampling import GREEDY
from headrace.checkpoint.quant_types import QuantType

NARROW = {"hidden_size": 64, "num_attention_heads": 3, "num_key_value_heads": 1}


def run(runner, tokens, prompt):
    """A prompt, drafts of which two are taken back, and steps beside a second sequence."""
    logits, texts = [prefill(runner, tokens[:prompt])], [tokens, tokens]
    drafts = span_of(runner, 0, prompt, 3, trail=(3, 4, 5))
    logits.append(step(runner, [drafts], [tokens[prompt], 1, 2], texts[:1])[:1])
    runner.states.copy(3, 0)
    other = []
    for turn, at in enumerate(range(prompt + 1, len(tokens), 2)):
        spans = [span_of(runner, 1, turn, 1), span_of(runner, 0, at, 2)]
        both = step(runner, spans, [tokens[turn], *tokens[at : at + 2]], texts)
        other.append(both[0])
        logits.append(both[1:])
    return np.concatenate(logits), np.array(other)


@pytest.mark.parametrize("kv_type", ["f16", pytest.param("q8", marks=pytest.mark.slow)])
def test_matches_the_reference_past_the_dense_length(new_device, tmp_path, kv_type):
    tiny = TinyModel(tmp_path, "qwen4exp", indexer_budget=32, mtp_num_hidden_layers=1, **NARROW)
    model, tokens, prompt = load_model(tiny.gguf), random_tokens(76), 69
    expected = reference_logits(model, tokens, kv_type=kv_type)
    with gpu_runner(
        model, new_device(), chunk=34, sequences=2, kv_type=kv_type, mtp=True
    ) as runner:
        logits, other = run(runner, tokens, prompt)
        first = runner.start_step(
            spans := [span_of(runner, 1, 0, 3)], tokens[:3], [GREEDY] * 3, [tokens]
        )
        trace = runner.stages[-1][1].mtp_step
        inputs = {trace.input: first.hidden().copy(), **runner.lookups(trace, tokens[1:4])}
        drafted = runner.gpu.start_step(trace, spans, inputs, [GREEDY] * 3)
        drafted.tokens()
        guesses = np.array([drafted.logits(row) for row in range(3)])
    for rows in slice(34), slice(35, prompt), slice(prompt, None):
        assert logit_error(logits[rows], expected[rows]) < 0.01
    assert logit_error(other, expected[: len(other)]) < 0.01
    assert logit_error(guesses, reference_predictor_logits(model, tokens[:4])) < 0.01


def test_blocks_whose_scores_tie_go_to_the_earliest(new_device, tmp_path):
    """With queries of zero all do. There are more blocks than the choosing kernel has threads."""
    sizes = {**NARROW, "num_hidden_layers": 1, "full_attention_interval": 1, "ple_layer_ids": []}
    sizes |= {"layer_types": ["full_attention"], "indexer_budget": 8, "indexer_compress_ratio": 1}
    tiny = TinyModel(tmp_path, "qwen4exp", **sizes)
    tiny.weights["model.layers.0.self_attn.indexer.q_layernorm.weight"][:] = -1
    model, tokens = load_model(tiny.gguf), random_tokens(301)
    with gpu_runner(model, new_device(), context=320, sequences=1) as runner:
        for page in range(5):
            runner.pages.import_(page, np.zeros(runner.pages.unit_bytes, np.uint8))
        prefill(runner, tokens[:8])
        logits = step(runner, [span_of(runner, 0, 300, 1)], tokens[300:])
    assert logit_error(logits, reference_logits(model, tokens)[300:]) < 0.01


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_flash_nexts_own_sizes(request, tmp_path, device):
    gpu = request.getfixturevalue("real_gpu")() if device == "gpu" else None
    model = load_model(TinyModel(tmp_path, "qwen4exp", QuantType.Q8_0, **FLASH_NEXT).gguf)
    tokens, prompt = random_tokens(2615), 2600
    expected = reference_logits(model, tokens)
    with ExitStack() as opened:
        if gpu:
            runner = opened.enter_context(gpu_runner(model, gpu, context=2688, chunk=1000))
        else:
            placement = whole_placement(model, 2688, sequences=2, state_slots=6)
            runner = runner_on(opened.enter_context(cpu_backend(placement)), model)
        logits, other = run(runner, tokens, prompt)
    bound = 0.01 if gpu else 0.03  # the CPU rounds activations to 8 bits
    for rows in slice(2000), slice(2400, prompt), slice(prompt, None):
        print(np.quantile(token_errors(logits[rows], expected[rows]), [0.5, 0.95, 1]))
        assert logit_error(logits[rows], expected[rows]) < bound
    assert logit_error(other, expected[: len(other)]) < bound
