"""Whole small models against transformers."""

import numpy as np
import pytest
from support.cuda import gpu_runner
from support.emulation import EmulatedDevice
from support.forward import (
    logit_error,
    median_error,
    prefill,
    prefill_then_decode,
    rotate_experts,
    span_of,
    step,
    zero_mixer,
)
from support.tiny_models import ARCHITECTURES, CONTAINERS, TinyModel, load_model, random_tokens

BOUND = 0.03
# Between them these take every branch of the kernels; emulating the others too takes minutes.
EMULATED = {
    ("qwen35moe", "gguf"),
    ("granitemoe", "gguf"),
    ("qwen35", "safetensors"),
    ("gemma3", "gguf"),
}
CASES = [
    pytest.param(device, architecture, container, marks=marks)
    for architecture in ARCHITECTURES
    for container in CONTAINERS
    for device, marks in [
        ("emulated", [] if (architecture, container) in EMULATED else [pytest.mark.slow]),
        ("gpu", [pytest.mark.gpu]),
    ]
]


def errors(tiny, model, device, host_layers=0, error=logit_error):
    """Of a prompt in two chunks, of single steps, and of steps that mix three sequences."""
    is_emulated = isinstance(device, EmulatedDevice)
    lengths, steps = ((70, 2, 0), 1) if is_emulated else ((150, 63, 0), 8)
    texts = [random_tokens(length + 3 * steps, seed) for seed, length in enumerate(lengths)]
    expected = [tiny.expected_logits(text) for text in texts]
    with gpu_runner(model, device, slots=0.5, host_layers=host_layers, chunk=67) as runner:
        alone = prefill_then_decode(runner, texts[0][: lengths[0] + steps], steps)
        prefill(runner, texts[1][: lengths[1]], sequence=1)
        at, got, wanted = [lengths[0] + steps, *lengths[1:]], [], []
        for _ in range(steps):
            spans = [span_of(runner, i, at[i], count) for i, count in enumerate((1, 2, 1))]
            rows = [
                (i, p) for i, span in enumerate(spans) for p in range(at[i], at[i] + span.length)
            ]
            got.extend(step(runner, spans, [texts[i][p] for i, p in rows], texts))
            wanted.extend(expected[i][p] for i, p in rows)
            at = [span.start + span.length for span in spans]
    return {
        "prefill": error(alone[:67], expected[0][:67]),
        "second chunk": error(alone[67:-steps], expected[0][67 : lengths[0]]),
        "decode": error(alone[-steps:], expected[0][lengths[0] : len(alone)]),
        "batch": error(np.array(got), np.array(wanted)),
    }


@pytest.mark.parametrize(
    ("new_device", "architecture", "container"), CASES, indirect=["new_device"]
)
def test_matches_transformers(new_device, tmp_path, architecture, container):
    tiny = TinyModel(tmp_path, architecture)
    found = errors(tiny, load_model(tiny.path(container)), new_device())
    print(found)
    assert max(found.values()) < BOUND / 3


@pytest.mark.parametrize(
    ("new_device", "architecture"),
    [
        ("emulated", "granitemoe"),
        *(pytest.param("gpu", a, marks=pytest.mark.gpu) for a in ARCHITECTURES),
    ],
    indirect=["new_device"],
)
def test_matches_with_the_first_layer_on_the_cpu(new_device, tmp_path, architecture):
    tiny = TinyModel(tmp_path, architecture)
    found = errors(tiny, load_model(tiny.gguf), new_device(), host_layers=1)
    print(found)
    assert max(found.values()) < BOUND


@pytest.mark.parametrize(
    ("new_device", "architecture"),
    [
        pytest.param(device, architecture, marks=mark)
        for architecture in ("qwen4exp", "deepseek2", "gemma4", "gpt-oss", "flint")
        for device, mark in [("emulated", pytest.mark.slow), ("gpu", pytest.mark.gpu)]
    ],
    indirect=["new_device"],
)
def test_logits_are_identical_through_all_three_tiers(new_device, tmp_path, architecture):
    model, runs = load_model(TinyModel(tmp_path, architecture).gguf), set()
    for slots, ram in [(1, "all"), (0.5, "all"), (0, "least")]:
        with gpu_runner(model, new_device(), slots=slots, ram=ram, chunk=67) as runner:
            logits = prefill_then_decode(runner, random_tokens(24), 2)
            assert (runner.counters().link_bytes > 0) == (slots < 1)
        runs.add(logits.tobytes())
    assert len(runs) == 1 and np.isfinite(logits).all()


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["rotated experts", "no delta rule", "no attention"])
def test_a_broken_model_does_not_match(real_gpu, tmp_path, fault):
    tiny = TinyModel(tmp_path, "qwen35moe")
    model = load_model(tiny.gguf)
    if fault == "rotated experts":
        broken = rotate_experts(model)
    else:
        broken = zero_mixer(model, 2 if fault == "no delta rule" else 3, tmp_path)
    found = errors(tiny, broken, real_gpu(), error=median_error)
    print(found)
    assert min(found.values()) > BOUND
