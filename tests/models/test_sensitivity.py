"""The bound that backends are held to tells a broken tiny model from a rounded one."""

import numpy as np
import pytest
from support.forward import (
    logit_error,
    median_error,
    prompt_logits,
    reference_logits,
    rotate_experts,
    whole_placement,
    zero_mixer,
)
from support.tiny_models import (
    ARCHITECTURES,
    MOE_ARCHITECTURES,
    load_model,
    quick_model,
    random_tokens,
)

from headrace.backends.reference.backend import ReferenceBackend
from headrace.backends.reference.maths import to_int8
from headrace.backends.reference.ops import ReferenceOps

BOUND = 0.03
TOKENS = random_tokens(64)


class RoundingOps(ReferenceOps):
    def linear(self, op, x):
        codes, scales = to_int8(x.reshape(len(x), -1, 32))
        return super().linear(op, (codes * scales[..., None]).reshape(x.shape))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_faults_exceed_the_bound_and_rounding_does_not(architecture, tmp_path):
    model = load_model(path := quick_model(tmp_path, architecture))
    expected = reference_logits(model, TOKENS)

    rounding = ReferenceBackend(whole_placement(model, len(TOKENS)), RoundingOps)
    assert 0 < logit_error(prompt_logits(rounding, model, TOKENS), expected) < BOUND / 2

    broken = [zero_mixer(load_model(path), index, tmp_path) for index in range(len(model.layers))]
    if architecture in MOE_ARCHITECTURES:
        broken.append(rotate_experts(load_model(path)))
    for faulty in broken:
        assert median_error(reference_logits(faulty, TOKENS), expected) > 5 * BOUND


def test_a_model_that_is_broken_at_a_tenth_of_its_positions_exceeds_the_bound(tmp_path):
    class Faulty(ReferenceOps):
        def moe(self, op, x):
            is_right = np.arange(len(x)) % 10 != 9 if op is last else True
            return super().moe(op, x) * np.reshape(is_right, (-1, 1))

    model = load_model(quick_model(tmp_path, "qwen3moe"))
    (last,), tokens = model.layers[-1].moes, random_tokens(100)
    logits = prompt_logits(ReferenceBackend(whole_placement(model, 100), Faulty), model, tokens)
    expected = reference_logits(model, tokens)
    assert median_error(logits, expected) == 0
    assert logit_error(logits, expected) > BOUND
