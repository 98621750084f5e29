"""Gemma 4, gpt-oss and Flint on the GPU."""

import numpy as np
import pytest
from support.cuda import gpu_runner
from support.emulation import EmulatedDevice
from support.families.windowed import FAMILIES, FULL, SLIDING, windowed_model
from support.forward import (
    logit_error,
    prefill,
    prefill_then_decode,
    reference_logits,
    span_of,
    step,
)
from support.tiny_models import CONTAINERS, load_model, random_tokens

from headrace.checkpoint.quant_types import QuantType

# Between them these take every branch of the kernels.
EMULATED = {("gemma4", "gguf"), ("gemma4-e", "gguf"), ("gpt-oss", "safetensors")}
CASES = [
    pytest.param(device, name, container, marks=marks)
    for name in FAMILIES
    for container in CONTAINERS
    for device, marks in [
        ("emulated", [] if (name, container) in EMULATED else [pytest.mark.slow]),
        ("gpu", [pytest.mark.gpu]),
    ]
]
# With fewer layers and experts.
REAL_SIZES = {
    "gemma4": {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "moe_intermediate_size": 704,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 128,
    },
    "gpt-oss": {
        "layer_types": [SLIDING],
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
    },
}


@pytest.mark.parametrize(("new_device", "name", "container"), CASES, indirect=["new_device"])
def test_matches_transformers(new_device, tmp_path, name, container):
    """In a prompt of two chunks, and in steps whose keys are split in two."""
    tiny, tokens = windowed_model(tmp_path, name, num_attention_heads=2), random_tokens(68)
    expected = tiny.expected_logits(tokens)
    with gpu_runner(load_model(tiny.path(container)), new_device(), slots=0.5, chunk=40) as runner:
        logits = prefill_then_decode(runner, tokens[:66], 1)
        spans = span_of(runner, 0, 66, 2), span_of(runner, 1, 0, 1)
        batch = step(runner, spans, [*tokens[66:], tokens[0]])
    for rows in slice(40), slice(40, 65), slice(65, 66):
        assert logit_error(logits[rows], expected[rows]) < 0.01
    assert logit_error(batch, expected[[66, 67, 0]]) < 0.01


def test_the_cpus_share_of_the_misses_has_the_biases(new_device, tmp_path):
    tiny = windowed_model(tmp_path, "gpt-oss", layer_types=[SLIDING], num_attention_heads=2)
    model, tokens = load_model(tiny.gguf), random_tokens(4)
    with gpu_runner(model, new_device(), slots=0, cpu_share=1.0) as runner:
        logits = [step(runner, [span_of(runner, 0, at, 1)], [t])[0] for at, t in enumerate(tokens)]
        assert runner.gpu.counters().cpu_assists >= len(tokens)
    assert logit_error(np.array(logits), reference_logits(model, tokens)) < 0.005


def test_heads_of_512(tmp_path):
    sizes = {"layer_types": [FULL], "global_head_dim": 512, "num_attention_heads": 2}
    model = load_model(windowed_model(tmp_path, "gemma4", enable_moe_block=False, **sizes).gguf)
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
    tiny = windowed_model(tmp_path, name, QuantType.Q8_0, **REAL_SIZES[name])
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
