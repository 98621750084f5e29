"""The element-wise operations on every backend, against PyTorch."""

import numpy as np
import pytest
import torch
from support.cuda import gpu_runner
from support.forward import cpu_logits, prefill_then_decode, reference_logits
from support.random_tensors import TensorFile

from headrace.checkpoint.values import read_floats
from headrace.layers.elementwise import (
    GroupedRMSNorm,
    Multiply,
    Reorder,
    Scale,
    Slice,
    Unary,
    soft_cap,
)
from headrace.layers.ops import Embedding, Linear
from headrace.models.model import Model

TOKENS = [3, 1, 4, 0, 5]


@pytest.fixture
def case(tmp_path):
    """A model in which some inputs are read again and others die, and its logits."""
    file = TensorFile(tmp_path / "weights")
    table, head = file.matrix(8, 320, std=2), file.matrix(64, 288)
    one, each, in_group, in_row = (file.vector(length) for length in (1, 320, 40, 320))
    x = Embedding(table)()
    h = Multiply()(Unary("gelu_tanh", 0.7, 1.5)(x), Unary("sigmoid")(Scale(-0.5, each)(x)))
    h += GroupedRMSNorm(40, 0.1, in_group, 1.0)(Unary("silu")(x))
    h += GroupedRMSNorm(80, 0.1, in_row)(Multiply()(x, x))
    h = Scale(weight=one)(Scale(3)(GroupedRMSNorm(320, 0.1)(h)))
    model = Model(
        "test", 8, (h,), soft_cap(4)(Linear(head)(Slice(7, 288)(Reorder(np.arange(320)[::-1])(h))))
    )

    def norm(x, group):
        return torch.rms_norm(x.view(len(x), -1, group), [group], eps=0.1).flatten(1)

    table, head, one, each, in_group, in_row = (
        torch.tensor(read_floats(tensor)) for tensor in (table, head, one, each, in_group, in_row)
    )
    x, functions = table[TOKENS], torch.nn.functional
    h = 1.5 * functions.gelu(0.7 * x, approximate="tanh") * torch.sigmoid(-0.5 * each * x)
    h += norm(functions.silu(x), 40) * (1 + in_group).repeat(8) + norm(x * x, 80) * in_row
    return model, (4 * torch.tanh((3 * one * norm(h, 320)).flip(1)[:, 7:295] @ head.T / 4)).numpy()


@pytest.mark.parametrize("logits", [reference_logits, cpu_logits])
def test_on_the_host(case, logits):
    model, expected = case
    np.testing.assert_allclose(logits(model, TOKENS), expected, atol=2e-5)


def test_on_the_gpu(case, new_device):
    model, expected = case
    with gpu_runner(model, new_device(), sequences=1) as runner:
        np.testing.assert_allclose(prefill_then_decode(runner, TOKENS, 2), expected, atol=0.01)
