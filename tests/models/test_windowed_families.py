"""Gemma 4, gpt-oss and Flint against transformers, on the NumPy and CPU backends."""

import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from support.cpu import cpu_backend
from support.families.windowed import FULL, SLIDING
from support.forward import (
    cpu_logits,
    logit_error,
    median_error,
    prefill_then_decode,
    reference_logits,
    runner_on,
    whole_placement,
)
from support.tiny_models import CONTAINERS, WINDOWED, TinyModel, load_model, random_tokens
from support.tiny_safetensors import encoded_entries, write_folder

from headrace.backends.reference import maths
from headrace.backends.reference.backend import ReferenceBackend
from headrace.checkpoint.quant_types import QuantType
from headrace.errors import ModelError
from headrace.layers.elementwise import Scale, Unary
from headrace.layers.ops import SWIGLU, Attention, Embedding, MoE, RoPE

TOKENS = random_tokens(300)  # past the window, the ring, and a CPU step's first segment
SHORT = TOKENS[:48]
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def tiny(request, tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp(request.param), request.param)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("tiny", WINDOWED, indirect=True)
def test_matches_transformers_in_a_prompt_and_in_steps(tiny, container):
    model, expected = load_model(tiny.path(container)), tiny.expected_logits(TOKENS)
    assert not model.notes
    placement = whole_placement(model, len(TOKENS))
    placement = replace(placement, capacity=replace(placement.capacity, chunk=150))
    is_packed = (tiny.architecture, container) == ("gpt-oss", "safetensors")
    for opened, bound in [
        (nullcontext(ReferenceBackend(placement)), TOLERANCE),
        (cpu_backend(placement), 0.02 if is_packed else TOLERANCE),
    ]:
        with opened as backend:
            logits = prefill_then_decode(runner_on(backend, model), TOKENS, 4)
        assert logit_error(logits[:-4], expected[:-4]) < bound
        assert logit_error(logits[-4:], expected[-4:]) < bound


def without(**changes):
    return lambda op: changes


def router_with(**changes):
    return lambda op: {"router": replace(op.router, **changes)}


@pytest.mark.parametrize(
    ("tiny", "kind", "change"),
    [
        ("gemma4", Attention, without(normalises_values=False)),
        ("gemma4", MoE, router_with(expert_scales=None)),
        ("gemma4", MoE, without(activation=SWIGLU)),
        ("gemma4", Scale, without(weight=None)),
        ("gemma4", Unary, without(inner=1e-3, outer=1e3)),
        ("gemma4-e", Attention, without(paged_window=0)),
        ("gemma4-e", Embedding, without(first=0)),
        ("gpt-oss", Attention, without(sinks=None)),
        ("gpt-oss", Attention, lambda op: {"rope": replace(op.rope, gain=1)}),
        ("gpt-oss", MoE, without(biases=())),
        ("gpt-oss", MoE, lambda op: router_with(gate=replace(op.router.gate, bias=None))(op)),
        ("flint", Attention, without(sinks=None)),
        ("flint", Attention, lambda op: {"rope": op.rope if op.window else RoPE((1.0,) * 16)}),
        ("flint", MoE, router_with(scoring="softmax")),
    ],
    indirect=["tiny"],
)
def test_a_missing_piece_of_maths_shows(tiny, kind, change):
    model = load_model(tiny.gguf)
    for op in model.stages()[0].ops:
        if isinstance(op, kind):
            vars(op).update(change(op))
    assert median_error(reference_logits(model, SHORT), tiny.expected_logits(SHORT)) > 0.015


@pytest.mark.parametrize("tiny", ["gpt-oss"], indirect=True)
@pytest.mark.parametrize("limits", [(np.inf, 7), (7, np.inf)])
def test_a_missing_clamp_shows(tiny, limits, monkeypatch):
    def activate(activation, gate, up):
        gate, up = np.minimum(gate, limits[0]), np.clip(up, -limits[1], limits[1])
        return gate * maths.sigmoid(1.702 * gate) * (up + 1)

    monkeypatch.setattr(maths, "activate", activate)
    logits = reference_logits(load_model(tiny.gguf), SHORT)
    assert median_error(logits, tiny.expected_logits(SHORT)) > 0.03


@pytest.mark.parametrize("tiny", ["gemma4-e"], indirect=True)
def test_towers_and_the_unused_keys_of_sharing_layers_are_skipped(tiny, tmp_path):
    weights = {n.replace("model.", "model.language_model.", 1): w for n, w in tiny.weights.items()}
    for name in "audio_tower.a", "embed_vision.b", "language_model.layers.3.self_attn.k_proj":
        weights[f"model.{name}.weight"] = np.ones((2, 2))
    config = {"model_type": "gemma4", "text_config": tiny.config, "audio_config": {}}
    model = load_model(write_folder(tmp_path, config, encoded_entries(weights)))
    assert logit_error(reference_logits(model, SHORT), tiny.expected_logits(SHORT)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "quant_type"), [("flint", QuantType.GGML_NVFP4), ("gemma4-e", QuantType.Q8_0)]
)
def test_quantised_files_on_the_cpu(name, quant_type, tmp_path):
    sizes = {"intermediate_size": 64, "moe_intermediate_size": 64}
    model = load_model(TinyModel(tmp_path, name, quant_type, **sizes).gguf)
    logits = cpu_logits(model, SHORT, slots="least")
    assert logit_error(logits, reference_logits(model, SHORT)) < 0.05


@pytest.mark.parametrize("tiny", ["gpt-oss"], indirect=True)
def test_transposed_experts_are_refused_by_name(tiny):
    with pytest.raises(ModelError, match=r"down_proj is in F32.*transposed"):
        load_model(tiny.unpacked)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma4-e", {"num_kv_shared_layers": 3}),
        ("gemma4-e", {"num_kv_shared_layers": 99}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"layer_types": ["chunked_attention", FULL]}),
        ("gemma4", {"sliding_window": None}),
        ("gpt-oss", {"swiglu_limit": 10.0}),
        ("flint", {"layer_types": [SLIDING]}),
    ],
)
def test_settings_that_cannot_run_are_refused_by_name(name, change, tmp_path):
    path = TinyModel(tmp_path, name).safetensors / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=next(iter(change))):
        load_model(path.parent)
