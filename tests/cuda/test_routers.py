"""Every way of choosing and weighing experts: the reference against transformers, and the CPU and
the GPU against the reference."""

from dataclasses import replace

import numpy as np
import pytest
from support.cuda import gpu_runner
from support.forward import (
    cpu_logits,
    logit_error,
    median_error,
    prefill_then_decode,
    reference_logits,
)
from support.random_tensors import TensorFile
from support.tiny_models import TinyModel, load_model, random_tokens

from headrace.backends.reference.maths import route
from headrace.layers.ops import Router

TOKENS = random_tokens(12)
GROUPED = {"scoring": "sigmoid", "groups": 4, "chosen_groups": 2}


def with_routers(folder, experts=40, *, biased=False, scaled=False, **options):
    sizes = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny = TinyModel(folder, "qwen3moe", num_experts=experts, moe_intermediate_size=32, **sizes)
    model, rng = load_model(tiny.gguf), np.random.default_rng(0)
    file = TensorFile(folder / "tables")
    for moe in model.stages()[0].moes:
        bias, scales = map(file.floats, rng.uniform([[-0.4], [0.5]], [[0.4], [3]], (2, experts)))
        tables = {
            "choice_bias": bias if biased else None,
            "expert_scales": scales if scaled else None,
        }
        object.__setattr__(moe, "router", replace(moe.router, **tables, **options))
    return model


def test_grouped_routing_matches_transformers():
    import torch
    from transformers.models.deepseek_v3 import DeepseekV3Config, modeling_deepseek_v3

    sizes = {"hidden_size": 40, "n_routed_experts": 40, "num_experts_per_tok": 5}
    config = DeepseekV3Config(**sizes, n_group=4, topk_group=2, routed_scaling_factor=1.0)
    theirs, rng = modeling_deepseek_v3.DeepseekV3TopkRouter(config), np.random.default_rng(0)
    logits, bias = rng.standard_normal((50, 40), np.float32), rng.random(40, np.float32) - 1
    with torch.no_grad():
        theirs.weight[:], theirs.e_score_correction_bias[:] = torch.eye(40), torch.tensor(bias)
        _, weights, experts = theirs(torch.tensor(logits))
    found, expected = np.zeros((2, 50, 40))
    np.put_along_axis(expected, experts.numpy(), weights.numpy(), axis=1)
    np.put_along_axis(found, *route(logits, Router(None, 5, **GROUPED), bias), axis=1)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "slots"),
    [
        ({**GROUPED, "biased": True, "scale": 2.5}, 0.5),
        ({**GROUPED, "scaled": True, "renormalise": False}, 1),
    ],
    ids=["biased, with misses", "scaled, all resident"],
)
def test_backends_route_as_the_reference_does(new_device, tmp_path, options, slots):
    model = with_routers(tmp_path, **options)
    expected = reference_logits(model, TOKENS)
    assert logit_error(cpu_logits(model, TOKENS), expected) < 1e-3
    with gpu_runner(model, new_device(), slots=slots) as runner:
        logits = prefill_then_decode(runner, TOKENS, 3)
    assert logit_error(logits[:-3], expected[:-3]) < 0.005
    assert logit_error(logits[-3:], expected[-3:]) < 0.005

    for name in options.keys() - GROUPED.keys() | {"chosen_groups"}:
        changed = options | {name: {"chosen_groups": 4, "renormalise": True, "scale": 1}.get(name)}
        unlike = with_routers(tmp_path / name, **changed)
        assert median_error(reference_logits(unlike, TOKENS), expected) > 0.02, name


@pytest.mark.gpu
def test_deepseeks_router_at_its_real_size(real_gpu, tmp_path):
    options = {"scoring": "sigmoid", "groups": 8, "chosen_groups": 4, "top_k": 8, "scale": 2.5}
    model = with_routers(tmp_path, 256, biased=True, **options)
    with gpu_runner(model, real_gpu(), slots=0.5) as runner:
        logits = prefill_then_decode(runner, TOKENS, 6)
    assert logit_error(logits, reference_logits(model, TOKENS)) < 0.005
