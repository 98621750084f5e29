"""Values beyond float16's range give right results, or none."""

from contextlib import closing

import numpy as np
import pytest
from support.adapters import adapted_model, random_adapter
from support.cuda import gpu_runner, put
from support.forward import (
    prefill,
    prompt_logits,
    reference_logits,
    span_of,
    step,
    token_errors,
    whole_placement,
)
from support.random_tensors import SCALINGS, WEIGHT_TYPES, TensorFile
from support.tiny_models import TinyModel, load_model, random_tokens

from headrace.backends.cuda.ops.gemm.launch import Gemm, multiply
from headrace.backends.cuda.runtime.arena import Arena
from headrace.backends.cuda.runtime.launcher import Launcher
from headrace.backends.cuda.weights import Weights
from headrace.backends.reference import maths
from headrace.backends.reference.backend import ReferenceBackend
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.values import read_floats
from headrace.layers.ops import Linear

TOKENS = random_tokens(15)
USUAL = QuantType.Q4_K, QuantType.AWQ4


def loud_model(folder, architecture, gain, adapted=False):
    """Each gate and up product is `gain` times its usual size, and the down products undo that."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny = TinyModel(folder, architecture, full_attention_interval=1, hidden_size=64, **sizes)
    for name, values in tiny.weights.items():
        if "down_proj" in name:
            values /= gain
        elif "gate_proj" in name or "up_proj" in name:
            values *= gain
    return adapted_model(tiny.gguf, random_adapter(tiny)) if adapted else load_model(tiny.gguf)


@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_gate_times_up_may_pass_65504(new_device, tmp_path, monkeypatch, architecture):
    model, peaks, activate = loud_model(tmp_path, architecture, 256), [], maths.activate

    def noting(*arguments):
        peaks.append(np.abs(activated := activate(*arguments)).max())
        return activated

    monkeypatch.setattr(maths, "activate", noting)
    expected = prompt_logits(ReferenceBackend(whole_placement(model, 15)), model, TOKENS)
    assert max(peaks) > 4 * 65504
    with gpu_runner(model, new_device(), slots=0.5) as runner:
        logits = [prefill(runner, TOKENS[:11])]
        for at, count in (11, 1), (12, 3):
            logits.append(step(runner, [span_of(runner, 0, at, count)], TOKENS[at : at + count]))
    assert token_errors(np.concatenate(logits), expected).max() < 0.01


def test_an_adapted_mlp_may_pass_it_too(new_device, tmp_path):
    model = loud_model(tmp_path, "qwen35", 256, adapted=True)
    with gpu_runner(model, new_device()) as runner:
        logits = prefill(runner, TOKENS[:3])
    assert token_errors(logits, reference_logits(model, TOKENS[:3])).max() < 0.01


def test_what_cannot_be_held_is_not_finite(new_device, tmp_path):
    """The engine fails a request whose logits are not."""
    with gpu_runner(loud_model(tmp_path, "qwen35", 8192), new_device()) as runner:
        assert not np.isfinite(prefill(runner, TOKENS[:3])).any()


@pytest.mark.parametrize(
    "quant_type",
    [pytest.param(each, marks=[] if each in USUAL else pytest.mark.slow) for each in WEIGHT_TYPES],
    ids=lambda quant_type: quant_type.name,
)
def test_outliers_meet_every_encoding(new_device, tmp_path, quant_type):
    file, rng = TensorFile(tmp_path / "weights", gap=3), np.random.default_rng(0)
    matrix = file.matrix(32, 768, quant_type, scaling=SCALINGS.get(quant_type, [None])[-1])
    inputs = (3000 * rng.standard_normal((18, 768))).astype(np.float16)
    exact = inputs.astype(np.float64)
    for token, column, code, value in [
        (0, 0, 0x7C00, 2**16),
        (0, 767, 0xFC40, -1.5 * 2**16),
        (17, 300, 0x7F80, 2**23),
    ]:
        inputs.view(np.uint16)[token, column], exact[token, column] = code, value
    expected = 1 + exact @ read_floats(matrix).T
    with closing(new_device()) as device:
        arena, launcher = Arena(device, 4 << 20), Launcher(device, print)
        loaded = Weights(arena).matrix(Linear(matrix))
        arena.load()
        for tokens, kind in (1, "step"), (18, "step"), (18, "prompt"):
            output = put(arena, np.ones((18, 32), np.float32))
            product = Gemm(loaded, put(arena, inputs), output, 4 * 32, "ADD", after_gate=True)
            multiply(launcher, "test", [product], tokens, kind)
            result = device.download(output, 4 * 32 * tokens).view(np.float32).reshape(-1, 32)
            assert token_errors(result, expected[:tokens]).max() < 2e-3


def test_a_prompts_partial_sums_may_pass_65504(new_device, tmp_path):
    """GeForce cards sum 128 columns at a time in float16."""
    matrix = TensorFile(tmp_path / "weights").matrix(24, 256, QuantType.Q8_0, std=10)
    inputs = (3000 * np.random.default_rng(0).standard_normal((9, 256))).astype(np.float16)
    expected = inputs.astype(np.float64) @ read_floats(matrix).T
    assert np.median(np.abs(expected)) > 2 * 65504
    with closing(new_device()) as device:
        arena = Arena(device, 4 << 20)
        loaded, output = Weights(arena).matrix(Linear(matrix)), arena.take(4 * expected.size)
        arena.load()
        product = Gemm(loaded, put(arena, inputs), output, 4 * 24)
        multiply(Launcher(device, print), "test", [product], 9, work="prompt")
        result = device.download(output, 4 * expected.size).view(np.float32).reshape(9, 24)
    assert token_errors(result, expected).max() < 2e-3
