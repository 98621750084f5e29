"""Absorbed latent attention on the CPU and the GPU, against the reference's spelt-out form."""

import numpy as np
import pytest
from support.cpu import cpu_backend
from support.cuda import gpu_runner
from support.forward import prefill, runner_on, span_of, step, token_errors, whole_placement
from support.random_tensors import SCALINGS
from support.real_sizes import DEEPSEEK, GLM, latent_model
from support.tiny_models import random_tokens

from headrace.backends.cpu import VARIANT_SETTING, _kernels
from headrace.backends.cpu import loaded as cpu
from headrace.backends.cuda import loaded as cuda
from headrace.backends.reference.backend import ReferenceBackend
from headrace.checkpoint.quant_types import WEIGHT_TYPES, QuantType

# As in support/real_sizes.py.
NARROW, MANY_HEADS, WHOLE_BLOCKS = (3, 64, 96, 32, 32), (35, 32, 32, 64, 32), (2, 512, 96, 32, 64)
ENCODINGS = [(each, scaling) for each in WEIGHT_TYPES for scaling in SCALINGS.get(each, [None])]
USUAL = {("Q8_0", None), ("Q4_K", None), ("FP8", "block"), ("AWQ4", "g128")}


def exercise(runner, length):
    """A prompt in chunks, steps of one and of several sequences, and a draft that is taken back."""
    tokens = random_tokens(length)
    logits = [prefill(runner, tokens, chunk=length * 2 // 3)]
    for spans in [
        [(0, length, 1)],
        [(1, 0, 1), (0, length + 1, 2)],
        [(0, length + 2, 1), (1, 1, 3)],
    ]:
        rows = sum(count for *_, count in spans)
        logits.append(step(runner, [span_of(runner, *s) for s in spans], random_tokens(rows, rows)))
    return np.concatenate(logits)


def worst_error(runner, model, length, kv_type="f16"):
    placement = whole_placement(model, length + 8, sequences=2, kv_type=kv_type)
    expected = exercise(runner_on(ReferenceBackend(placement), model), length)
    return token_errors(exercise(runner, length), expected).max()


def cpu_error(model, length, kv_type="f16"):
    with cpu_backend(whole_placement(model, length + 8, sequences=2, kv_type=kv_type)) as backend:
        return worst_error(runner_on(backend, model), model, length, kv_type)


def gpu_error(model, device, length, kv_type="f16"):
    sizes = {"context": length + 8, "chunk": length, "sequences": 2, "kv_type": kv_type}
    with gpu_runner(model, device, **sizes) as runner:
        return worst_error(runner, model, length, kv_type)


@pytest.mark.parametrize("variant", _kernels.variants())
@pytest.mark.parametrize(
    ("sizes", "length", "kv_type", "joined"),
    [(NARROW, 1086, "f16", False), (MANY_HEADS, 62, "q8", True), (GLM, 66, "f16", True)],
)
def test_on_the_cpu(tmp_path, monkeypatch, variant, sizes, length, kv_type, joined):
    monkeypatch.setenv(VARIANT_SETTING, variant)
    assert cpu_error(latent_model(tmp_path, sizes, joined=joined), length, kv_type) < 2e-3


@pytest.mark.parametrize(("quant_type", "scaling"), ENCODINGS)
def test_every_encoding_on_the_cpu(tmp_path, quant_type, scaling):
    """A head's rows start and end inside FP8's blocks of scales."""
    assert cpu_error(latent_model(tmp_path, WHOLE_BLOCKS, quant_type, scaling), 24) < 0.015


@pytest.mark.parametrize(
    ("sizes", "length", "kv_type", "joined"),
    [(NARROW, 62, "f16", False), (MANY_HEADS, 4, "q8", True)],
)
def test_on_the_gpu(new_device, tmp_path, sizes, length, kv_type, joined):
    model = latent_model(tmp_path, sizes, joined=joined)
    assert gpu_error(model, new_device(), length, kv_type) < 5e-3


@pytest.mark.parametrize(
    ("quant_type", "scaling"),
    [
        pytest.param(each, scaling, marks=() if (each.name, scaling) in USUAL else pytest.mark.slow)
        for each, scaling in ENCODINGS
    ],
)
def test_every_encoding_on_the_gpu(new_device, tmp_path, quant_type, scaling):
    model = latent_model(tmp_path, WHOLE_BLOCKS, quant_type, scaling)
    assert gpu_error(model, new_device(), 3) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "length", "kv_type", "quant_type", "scaling"),
    [(GLM, 2200, "f16", QuantType.Q8_0, None), (DEEPSEEK, 450, "q8", QuantType.FP8, "block")],
)
def test_at_real_sizes(real_gpu, tmp_path, sizes, length, kv_type, quant_type, scaling):
    model = latent_model(tmp_path, sizes, quant_type, scaling, joined=bool(scaling))
    assert gpu_error(model, real_gpu(), length, kv_type) < 0.01


@pytest.mark.parametrize("count", [lambda at: cpu.Loaded(at, 1).footprint(), cuda.footprint])
@pytest.mark.parametrize(("kv_type", "token_bytes"), [("f16", 2 * 576), ("q8", 576 + 8)])
def test_the_cache_holds_one_latent_for_all_heads(tmp_path, count, kv_type, token_bytes):
    model = latent_model(tmp_path, (4, *GLM[1:]))
    assert count(whole_placement(model, 1024, kv_type=kv_type)).kv == 1024 * token_bytes


@pytest.mark.parametrize("backend", [cpu, cuda])
@pytest.mark.parametrize("sizes", [(1, 1024, 32, 32, 32), (1, 64, 32, 16, 32)])
def test_sizes_without_a_kernel_are_named(tmp_path, backend, sizes):
    op = latent_model(tmp_path, sizes).streams[0].op
    assert f"latents of {sizes[1]}" in backend.unsupported(op)
