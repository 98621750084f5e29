"""Gemma 4, gpt-oss and Flint on the GPU."""

from unittest.mock import patch

import numpy as np
import pytest
from support.cuda import gpu_runner
from support.emulation import EmulatedDevice
from support.families.windowed import FULL, SLIDING
from support.forward import (
    logit_error,
    prefill,
    prefill_then_decode,
    reference_logits,
    span_of,
    step,
    token_errors,
)
from support.real_sizes import REAL_SIZES
from support.tiny_models import TinyModel, load_model, random_tokens

from headrace.backends.reference import maths
from headrace.checkpoint.quant_types import QuantType

# Between them these take every branch of the kernels. test_architectures.py has the rest.
EMULATED = [("gemma4", "gguf"), ("gemma4-e", "gguf"), ("gpt-oss", "safetensors")]


@pytest.mark.parametrize(("name", "container"), EMULATED)
def test_matches_transformers(tmp_path, name, container):
    """In a prompt of two chunks, and in steps whose keys are split in two."""
    tiny, tokens = TinyModel(tmp_path, name, num_attention_heads=2), random_tokens(68)
    expected = tiny.expected_logits(tokens)
    model = load_model(tiny.path(container))
    with gpu_runner(model, EmulatedDevice(), slots=0.5, chunk=40) as runner:
        logits = prefill_then_decode(runner, tokens[:66], 1)
        spans = span_of(runner, 0, 66, 2), span_of(runner, 1, 0, 1)
        batch = step(runner, spans, [*tokens[66:], tokens[0]])
    for rows in slice(40), slice(40, 65), slice(65, 66):
        assert logit_error(logits[rows], expected[rows]) < 0.01
    assert logit_error(batch, expected[[66, 67, 0]]) < 0.01


def test_the_cpus_share_of_the_misses_has_the_biases(new_device, tmp_path):
    tiny = TinyModel(tmp_path, "gpt-oss", layer_types=[SLIDING], num_attention_heads=2)
    model, tokens = load_model(tiny.gguf), random_tokens(4)
    with gpu_runner(model, new_device(), slots=0, cpu_share=1.0) as runner:
        logits = [step(runner, [span_of(runner, 0, at, 1)], [t])[0] for at, t in enumerate(tokens)]
        assert runner.gpu.counters().cpu_assists >= len(tokens)
    assert logit_error(np.array(logits), reference_logits(model, tokens)) < 0.005


def test_gemmas_geglu_may_pass_65504_in_the_mlp_and_the_experts(new_device, tmp_path):
    tiny = TinyModel(tmp_path, "gemma4", layer_types=[FULL], num_attention_heads=2)
    for name, values in tiny.weights.items():
        values *= 256 if "gate_" in name or "up_proj" in name else 1
    assert_exact_beyond_float16(tiny, new_device(), "activate")


def test_gpt_osss_residual_may_pass_65504(new_device, tmp_path):
    """As in the last layer of the 120b."""
    tiny = TinyModel(tmp_path, "gpt-oss", layer_types=[SLIDING], num_attention_heads=2)
    tiny.weights["model.layers.0.mlp.experts.down_proj"] *= 2**19
    assert_exact_beyond_float16(tiny, new_device(), "rms_norm")


def assert_exact_beyond_float16(tiny, device, function):
    """The values that pass it go into or come out of the reference's `function`."""
    model, tokens, peaks = load_model(tiny.gguf), random_tokens(4), []
    original = getattr(maths, function)

    def noting(*arguments):
        result = original(*arguments)
        peaks.extend(np.abs(x).max() for x in (result, *arguments) if isinstance(x, np.ndarray))
        return result

    with patch.object(maths, function, noting):
        reference_logits(model, tokens)
    assert max(peaks) > 2 * 65504
    with gpu_runner(model, device, slots=0.5) as runner:
        logits = prefill_then_decode(runner, tokens, 1)
    assert token_errors(logits, tiny.expected_logits(tokens)).max() < 0.01


def test_heads_of_512(tmp_path):
    sizes = {"layer_types": [FULL], "global_head_dim": 512, "num_attention_heads": 2}
    model = load_model(TinyModel(tmp_path, "gemma4", enable_moe_block=False, **sizes).gguf)
    tokens = random_tokens(20)
    with gpu_runner(model, EmulatedDevice()) as runner:
        logits = prefill_then_decode(runner, tokens, 1)
    expected = reference_logits(model, tokens)
    assert max(logit_error(logits, expected), logit_error(logits[-1:], expected[-1:])) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kv_type", "as_if"),
    [
        ("gemma4", "f16", {}),
        ("gemma4", "q8", {"shared_bytes": 99 << 10, "multiprocessors": 28}),
        ("gpt-oss", "f16", {}),
    ],
    ids=["gemma4", "gemma4 on a small card", "gpt-oss"],
)
def test_real_sizes_match_the_reference(real_gpu, tmp_path, monkeypatch, name, kv_type, as_if):
    if as_if:
        monkeypatch.setenv("DISABLE_MMA_V3", "1")  # Triton's switch for Hopper's own instructions
    tiny = TinyModel(tmp_path, name, QuantType.Q8_0, **REAL_SIZES[name])
    model, tokens = (
        load_model(tiny.gguf if name == "gemma4" else tiny.safetensors),
        random_tokens(305),
    )
    expected, device = reference_logits(model, tokens, kv_type=kv_type), real_gpu()
    device.target = device.target._replace(**as_if)
    with gpu_runner(model, device, slots=0.7, context=320, chunk=170, kv_type=kv_type) as runner:
        assert logit_error(prefill(runner, tokens[:300]), expected[:300]) < 0.01
        runs = (300, 1), (301, 1), (302, 3)
        logits = [step(runner, [span_of(runner, 0, at, n)], tokens[at : at + n]) for at, n in runs]
    assert logit_error(np.concatenate(logits), expected[300:]) < 0.01
