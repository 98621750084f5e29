"""Staging the next layer's likely experts changes when bytes cross the link, and nothing else."""

import ctypes
from unittest.mock import patch

import numpy as np
import pytest
from support.cuda import gpu_runner, small_mixture, wide_model
from support.emulation import EmulatedDevice
from support.forward import logit_error, span_of, step
from support.tiny_models import load_model, random_tokens

from headrace.backends.cuda.offload import prefetch
from headrace.backends.cuda.offload.expert_slots import ExpertSlots
from headrace.backends.cuda.ops.moe.routing import Routing
from headrace.checkpoint.quant_types import QuantType
from headrace.experts.counters import TierCounters

SIZES = {"context": 64, "chunk": 32, "sequences": 2}


class Interleaving(EmulatedDevice):
    """Runs the link's stream before each router. Every `lost`-th segment is then spoilt, and
    all of an expert's but the share that has `arrived`."""

    def __init__(self, lost, arrived=1):
        super().__init__()
        self.lost, self.arrived, self.gpu = lost, arrived, None

    def launch(self, kernel, *arguments, **options):
        if getattr(kernel, "struct", "").startswith("Route<"):
            self._do(self.stage)
        super().launch(kernel, *arguments, **options)

    def stage(self):
        with patch.object(prefetch, "PATIENCE_NANOSECONDS", 0):
            self.gpu.slots.stage_guesses()
        _, segments, stamps, each = self.gpu.slots.prefetcher.staging.values()
        for index in range(prefetch.GUESSES * each):
            if index % each < self.arrived * each and (not self.lost or index % self.lost):
                continue
            ctypes.memset(segments + index * prefetch.STAGED_BYTES, 0xFF, prefetch.STAGED_BYTES)
            ctypes.memset(stamps + 8 * index, 0, 8)


def decode(model, device, count, rows=2, **options):
    """The logits of the steps, the counters, and the bytes that were foreseen."""
    with gpu_runner(model, device, **SIZES, **options) as runner:
        device.gpu = runner.gpu
        logits = [
            step(runner, [span_of(runner, sequence, at, 1) for sequence in range(rows)], tokens)
            for at, tokens in enumerate(
                np.reshape(random_tokens(rows * count), (count, -1)).tolist()
            )
        ]
        return (
            np.concatenate(logits),
            runner.counters(),
            runner.gpu.slots.own_counters().foreseen_bytes,
        )


@pytest.fixture
def model(tmp_path):
    return load_model(small_mixture(tmp_path, layers=5).gguf)


def test_staged_segments_and_fetched_ones_make_the_same_expert(model):
    plain, unaided, foreseen = decode(model, EmulatedDevice(), 4, slots=0.3)
    assert foreseen == 0
    most = unaided.link_bytes
    for lost in 0, 2:
        logits, counters, foreseen = decode(model, Interleaving(lost), 4, slots=0.3)
        assert np.array_equal(logits, plain)
        assert (counters - unaided).link_bytes > 0
        assert counters - unaided == TierCounters(link_bytes=(counters - unaided).link_bytes)
        # The first layer cannot be foreseen, and chance would find far less.
        assert unaided.link_bytes / (5 if lost else 2.5) < foreseen < most
        most = foreseen


def test_experts_are_staged_from_ram_slots_too(model):
    logits, _, foreseen = decode(model, Interleaving(2), 6, slots=0.3, ram=0.7)
    assert foreseen > 0
    assert np.array_equal(logits, decode(model, EmulatedDevice(), 6, slots=1)[0])


def test_experts_may_lie_anywhere_in_their_file(tmp_path):
    folder = small_mixture(tmp_path, QuantType.BF16).safetensors
    data = (path := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end] + b" " * ((2 - end) % 16)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    model = load_model(folder)
    logits, _, foreseen = decode(model, Interleaving(0), 2, slots=0.3)
    assert foreseen > 0
    assert np.array_equal(logits, decode(model, EmulatedDevice(), 2, slots=1)[0])


def test_a_staged_expert_gets_a_slot_instead_of_the_cpu(model):
    plain, unaided, _ = decode(model, EmulatedDevice(), 4, slots=0.3, cpu_share=1.0)
    logits, counters, _ = decode(model, Interleaving(0), 4, slots=0.3, cpu_share=1.0)
    assert unaided.gpu_hits == 0 < counters.gpu_hits
    assert counters.cpu_assists < unaided.cpu_assists / 2
    assert logit_error(logits, plain) < 0.03


def test_the_cpu_takes_only_what_it_would_finish_before_the_link(tmp_path):
    model = load_model(small_mixture(tmp_path, layers=5, width=160).gguf)
    plain, shares = decode(model, EmulatedDevice(), 8, 1, slots=1)[0], []
    for arrived in 0, 0.5:
        logits, seen, _ = decode(model, Interleaving(0, arrived), 8, 1, slots=0.1, cpu_share=0.6)
        assert logit_error(logits, plain) < 0.03
        shares.append(seen.cpu_assists / (seen.uses - seen.gpu_hits))
    assert 0.55 < shares[0] <= 0.6 and 0.3 < shares[1] < 0.52


@pytest.mark.gpu
def test_staging_in_turn_with_the_step(real_gpu, model, monkeypatch):
    """This stages even under compute-sanitizer, which may run one kernel at a time."""
    plain, _, _ = decode(model, real_gpu(), 4, 1, slots=1)
    route = Routing._route

    def stage_then_route(self, batch, *arguments):
        if batch.is_step:
            batch.launcher._overlap = False
            link = batch.slots.link_arguments()
            batch.slots.prefetcher.stage(clock=1 << 20, link=link, stream=None)
        route(self, batch, *arguments)

    monkeypatch.setattr(Routing, "_route", stage_then_route)
    monkeypatch.setattr(ExpertSlots, "stage_guesses", lambda self: None)
    monkeypatch.setattr(prefetch, "PATIENCE_NANOSECONDS", 0)
    logits, _, foreseen = decode(model, real_gpu(), 4, 1, slots=0.3)
    assert foreseen > 0
    assert np.array_equal(logits, plain)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "ram"), [(1, "all"), (2, "all"), (1, 0.6), (2, 0.6)])
def test_a_real_race_with_the_link_changes_no_logit(real_gpu, tmp_path, rows, ram):
    model = wide_model(tmp_path, QuantType.Q4_K)
    resident, _, _ = decode(model, real_gpu(), 60, rows, slots=1)
    logits, _, foreseen = decode(model, real_gpu(), 60, rows, slots=0.4, ram=ram)
    assert foreseen > 0
    assert np.array_equal(logits, resident)
