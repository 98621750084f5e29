"""Short prompts, which are padded and whose launches are repeated, against unpadded ones."""

from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
from support.cuda import gpu_runner, wide_model
from support.emulation import EmulatedDevice
from support.forward import prefill, span_of
from support.tiny_models import load_model, quick_model, random_tokens

from headrace.backends.cuda import short_prompts
from headrace.checkpoint.quant_types import QuantType

TOKENS = random_tokens(256)


def tiny(tmp_path, architecture="qwen35moe"):
    return load_model(quick_model(tmp_path, architecture, num_hidden_layers=2))


def turns(model, device, lengths):
    """Two sequences take turns, so the repeated launches meet other slots and positions."""
    with gpu_runner(model, device, context=512, chunk=128) as runner:
        ends, logits = [0, 0], []
        for turn, length in enumerate(lengths):
            start = ends[sequence := turn % 2]
            ends[sequence] += length
            logits.append(prefill(runner, TOKENS[start : ends[sequence]], sequence, start))
        return np.concatenate(logits)


def assert_padding_changes_nothing(model, new_device, lengths, monkeypatch):
    padded = turns(model, new_device(), lengths)
    monkeypatch.setattr(short_prompts, "LONGEST", 0)
    assert np.isfinite(padded).all()
    assert np.array_equal(padded, turns(model, new_device(), lengths))


def test_padding_changes_no_logit(tmp_path, new_device, monkeypatch):
    assert_padding_changes_nothing(tiny(tmp_path), new_device, (5, 19, 32, 67), monkeypatch)


@pytest.mark.gpu
def test_padding_changes_no_logit_at_real_sizes(tmp_path, real_gpu, monkeypatch):
    model = wide_model(tmp_path, QuantType.Q4_K)
    assert_padding_changes_nothing(model, real_gpu, (9, 33, 50, 65, 100, 127), monkeypatch)


def test_only_the_caches_launches_are_worked_out_again(tmp_path):
    with gpu_runner(tiny(tmp_path, "granitemoe"), EmulatedDevice()) as runner:
        prefill(runner, TOKENS[:3])
        launcher = runner.gpu.launcher
        launcher.launch = Mock(wraps=launcher.launch)
        prefill(runner, TOKENS[3:7], start=3)
    labels = {call.args[0] for call in launcher.launch.call_args_list}
    assert "attention" in labels and not labels & {"input projections", "route", "experts: down"}


@pytest.mark.parametrize("architecture", ["qwen35moe", "qwen4exp"])
def test_leavings_do_not_reach_the_padding(tmp_path, new_device, architecture):
    with gpu_runner(tiny(tmp_path, architecture), device := new_device()) as runner:
        (gpu, stage), span = runner.stages[-1], span_of(runner, 0, 0, 3)
        with closing(gpu.begin_prefill(span, 3)) as own:
            device.upload(own.address, np.full(sum(gpu.loaded.pass_sizes(32, 32)), 255, np.uint8))
            own.upload_rows()
            for layer in stage.layers:
                own.run(layer, span, runner.lookups(layer, TOKENS[:3], [span], [TOKENS]))
            assert np.isfinite(own.read(span_of(runner, 0, 0, 32))).all()
