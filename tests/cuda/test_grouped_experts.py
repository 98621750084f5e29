"""Experts with separate scales and zero points, through every tier."""

import numpy as np
import pytest
from support.cuda import gpu_runner, small_mixture, wide_model
from support.forward import logit_error, prefill_then_decode, reference_logits
from support.tiny_models import load_model, random_tokens

from headrace.checkpoint.quant_types import QuantType

TOKENS, STEPS = random_tokens(12), 2
SIZES = {"context": 64, "chunk": 32, "sequences": 1}


def check_tiers(model, new_device):
    def run(**options):
        with gpu_runner(model, new_device(), **SIZES, **options) as runner:
            return prefill_then_decode(runner, TOKENS, STEPS), runner.counters()

    resident, _ = run(slots=1)
    assert logit_error(resident, reference_logits(model, TOKENS)) < 0.03
    streamed, counters = run(slots=0, ram="least")
    assert counters.disk_reads > 0
    assert np.array_equal(streamed, resident)
    shared, counters = run(slots=0, cpu_share=1.0)
    assert counters.cpu_assists > 0
    assert logit_error(shared[-STEPS:], resident[-STEPS:]) < 0.03


def test_awq_experts(new_device, tmp_path):
    model = load_model(small_mixture(tmp_path, QuantType.AWQ4, layers=2).safetensors)
    assert len(model.layers[0].moes[0].experts.parts(0)) == 9
    check_tiers(model, new_device)


@pytest.mark.gpu
@pytest.mark.parametrize("quant_type", [QuantType.AWQ4, QuantType.GPTQ4, QuantType.INT4], ids=str)
def test_at_a_real_models_sizes(real_gpu, tmp_path, quant_type):
    check_tiers(wide_model(tmp_path, quant_type, experts=16), real_gpu)
