"""Qwen3.6-35B-A3B's head and expert sizes, in a model of two layers."""

import numpy as np
import pytest
from support.cuda import gpu_runner, wide_model
from support.emulation import TARGETS, EmulatedDevice
from support.forward import (
    logit_error,
    prefill,
    prefill_then_decode,
    reference_logits,
    span_of,
    step,
)
from support.tiny_models import TinyModel, load_model, random_tokens

from headrace.checkpoint.quant_types import QuantType


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("quant_type", "kv_type", "as_if"),
    [
        (QuantType.Q4_K, "f16", {}),
        (QuantType.Q8_0, "q8", {}),
        (QuantType.Q8_0, "f16", {"shared_bytes": 99 << 10, "multiprocessors": 28}),
    ],
    ids=["Q4_K", "8-bit cache", "tiled for a small card"],
)
def test_matches_the_reference(real_gpu, tmp_path, monkeypatch, quant_type, kv_type, as_if):
    if as_if:
        monkeypatch.setenv("DISABLE_MMA_V3", "1")  # Triton's switch for Hopper's own instructions
    model, tokens, prompt, sequences = wide_model(tmp_path, quant_type), random_tokens(700), 640, 20
    expected = reference_logits(model, tokens, kv_type=kv_type)
    sizes = {"context": 704, "chunk": 300, "sequences": sequences, "kv_type": kv_type}
    results = []
    for slots in (1, 0.6, 0):
        device = real_gpu()
        device.target = device.target._replace(**as_if)
        with gpu_runner(model, device, slots=slots, **sizes) as runner:
            logits, at = [prefill(runner, tokens[:prompt])], prompt
            for rows in (1, 1, 2, 3, 8, 11, 20):
                logits.append(step(runner, [span_of(runner, 0, at, rows)], tokens[at : at + rows]))
                at += rows
            fresh = [span_of(runner, i, 0, 1) for i in range(sequences)]
            logits.append(step(runner, fresh, tokens[:1] * sequences))
        results.append(np.concatenate(logits))
    assert logit_error(results[0][:prompt], expected[:prompt]) < 0.01
    assert logit_error(results[0][prompt:at], expected[prompt:at]) < 0.01
    assert logit_error(results[0][at:], expected[[0] * sequences]) < 0.01
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2])


def check_attention(device, folder, head_dim, heads, kv_type="f16"):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": heads, "num_key_value_heads": 1}
    model = load_model(TinyModel(folder, "qwen3", head_dim=head_dim, **sizes).gguf)
    tokens = random_tokens(101)
    with gpu_runner(model, device, kv_type=kv_type) as runner:
        logits = prefill_then_decode(runner, tokens, 1)
    expected = reference_logits(model, tokens, kv_type=kv_type)
    for rows in slice(100), slice(96, 100), slice(100, None):
        assert logit_error(logits[rows], expected[rows]) < 0.01


def test_wide_heads_in_little_shared_memory(tmp_path):
    """Attention then takes half a page at a time."""
    check_attention(EmulatedDevice(), tmp_path, 256, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_type", ["f16", "q8"])
@pytest.mark.parametrize(("head_dim", "heads"), [(32, 3), (96, 1), (128, 8), (256, 6)])
def test_head_sizes(real_gpu, tmp_path, head_dim, heads, kv_type):
    check_attention(real_gpu(), tmp_path, head_dim, heads, kv_type)


def test_a_small_card_scans_in_wider_slices(tmp_path):
    sizes = {"num_hidden_layers": 1, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    model, tokens = load_model(TinyModel(tmp_path, "qwen35", **sizes).gguf), random_tokens(70)
    with gpu_runner(model, EmulatedDevice()) as runner:
        assert logit_error(prefill(runner, tokens), reference_logits(model, tokens)) < 0.01


def test_a_step_can_be_taken_back_and_a_sequence_copied(new_device, tmp_path):
    tiny = TinyModel(tmp_path, "qwen35", num_hidden_layers=2)
    model, tokens = load_model(tiny.gguf), random_tokens(12)
    expected = reference_logits(model, tokens, kv_type="q8")
    with gpu_runner(model, new_device(), kv_type="q8") as runner:
        assert logit_error(prefill(runner, tokens[:9]), expected[:9]) < 0.01
        guesses = span_of(runner, 0, 9, 3, trail=(3, 4, 5))
        step(runner, [guesses], [tokens[9], tokens[10], tokens[11] + 1])
        resumed = span_of(runner, 1, 11, 1)
        runner.states.copy(4, resumed.state)
        runner.pages.copy(guesses.pages[0], resumed.pages[0])
        assert logit_error(step(runner, [resumed], tokens[11:]), expected[11:]) < 0.01
        assert (
            logit_error(step(runner, [span_of(runner, 0, 9, 1)], [tokens[9]]), expected[9:10])
            < 0.01
        )


def test_experts_on_warpgroups(tmp_path):
    tiny = TinyModel(tmp_path, "qwen35moe", QuantType.Q8_0, num_hidden_layers=1)
    model, tokens, device = load_model(tiny.gguf), random_tokens(132), EmulatedDevice()
    device.target = TARGETS[90]._replace(multiprocessors=3)
    with gpu_runner(model, device, chunk=130) as runner:
        assert logit_error(prefill(runner, tokens), reference_logits(model, tokens)) < 0.01
