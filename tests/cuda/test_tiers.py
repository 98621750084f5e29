"""Where an expert comes from never changes an answer."""

import os
import time

import numpy as np
import pytest
from support.cuda import gpu_runner, mixed_sizes, small_mixture
from support.forward import logit_error, prefill, prefill_then_decode, span_of, step
from support.tiny_models import TinyModel, load_model, random_tokens

from headrace.backends.cuda.offload import host_tier
from headrace.backends.cuda.offload.residency import POPULARITY_TOKENS, Popularity
from headrace.backends.cuda.offload.slot_layout import cut_slots, expert_sizes, least_bytes
from headrace.backends.cuda.offload.slot_tables import NOTICE_BYTES
from headrace.checkpoint.quant_types import QuantType
from headrace.errors import InferenceError
from headrace.experts.counters import Tier

TOKENS = random_tokens(48)
STEPS = 4
SIZES = {"context": 64, "chunk": 32, "sequences": 2}


@pytest.fixture
def tiny(tmp_path):
    return small_mixture(tmp_path)


@pytest.fixture
def run(tiny, new_device):
    def run(device=None, **options):
        with gpu_runner(
            load_model(tiny.gguf), device or new_device(), **SIZES, **options
        ) as runner:
            return prefill_then_decode(runner, TOKENS, STEPS), runner.counters()

    return run


def test_logits_are_identical_in_every_pool(run):
    resident, counters = run(slots=1)
    assert counters.gpu_hits == counters.uses > 0
    for slots, ram in [(0, "all"), (0.7, "all"), (0, "least"), (0.7, "least")]:
        logits, counters = run(slots=slots, ram=ram)
        assert np.array_equal(logits, resident), (slots, ram)
        assert counters.link_bytes > 0
        assert (counters.disk_reads > 0) == (ram == "least")


@pytest.mark.parametrize("slots", [1, 0.7])
def test_a_lone_token_is_counted_and_leaves_no_notice_for_the_next(tiny, new_device, slots):
    model, device = load_model(tiny.gguf), new_device()
    top_k = model.layers[0].moes[0].top_k
    with gpu_runner(model, device, slots=slots, **SIZES) as runner:
        step(runner, [span_of(runner, 0, 0, 1)], [7])
        assert runner.counters().uses == top_k * len(model.layers)
        for notices in runner.gpu.slots.tables.notices:
            assert not device.download(notices, top_k * NOTICE_BYTES).any()


def test_the_cpus_share_changes_only_rounding(run):
    alone, _ = run(slots=0)
    for share, ram in [(0.5, "all"), (1.0, "least")]:
        logits, counters = run(slots=0, cpu_share=share, ram=ram)
        assert counters.cpu_assists > 0
        assert np.array_equal(logits[:-STEPS], alone[:-STEPS])
        assert 0 < logit_error(logits[-STEPS:], alone[-STEPS:]) < 0.03


@pytest.mark.parametrize("ram", ["all", 0.6])
def test_the_cpu_takes_a_short_prompts_rarest_experts_off_the_link(tiny, new_device, ram):
    def run(share):
        options = {"slots": 0.4, "ram": ram, "cpu_share": share, **SIZES}
        with gpu_runner(load_model(tiny.gguf), new_device(), **options) as runner:
            return prefill(runner, TOKENS[:20]), runner.counters()

    (alone, unaided), (_, some), (logits, most) = run(0.0), run(0.5), run(0.9)
    assert 0 == unaided.cpu_assists < some.cpu_assists < most.cpu_assists
    assert most.link_bytes < some.link_bytes < unaided.link_bytes
    assert 0 < logit_error(logits, alone) < 0.03


def test_an_imitated_link_slows_prompts_too(tiny, new_device):
    with gpu_runner(load_model(tiny.gguf), new_device(), slots=0.7, **SIZES) as runner:
        prefill(runner, TOKENS)  # compiles
        runner.gpu.slots.empty()
        rate = runner.gpu.slots.link_bytes_per_second = runner.counters().link_bytes / 2
        before, started = runner.counters(), time.monotonic()
        prefill(runner, TOKENS)
        assert time.monotonic() - started >= (runner.counters() - before).link_bytes / rate > 1


def test_steps_between_the_chunks_of_a_prompt_disturb_neither(tiny, new_device):
    def run(slots):
        steps = []

        def between():
            steps.append(step(runner, [span_of(runner, 1, len(steps), 1)], [len(steps)]))

        with gpu_runner(load_model(tiny.gguf), new_device(), slots=slots, **SIZES) as runner:
            return np.concatenate([prefill(runner, TOKENS, between=between), *steps])

    assert np.array_equal(run(0.7), run(1))


def test_a_prompt_moves_each_expert_once_and_gives_its_slots_back(tiny, new_device):
    model = load_model(tiny.gguf)
    with gpu_runner(model, new_device(), slots=0.7, **SIZES) as runner:
        prefill(runner, TOKENS)
        layers = [layer.moes[0].experts for layer in model.layers]
        assert runner.counters().link_bytes == sum(len(e) * e.expert_bytes for e in layers)
        resident = sum((row == Tier.GPU).sum() for row in runner.residency().values())
        for at in range(8):
            step(runner, [span_of(runner, 1, at, 1)], [at])
        assert sum((row == Tier.GPU).sum() for row in runner.residency().values()) > resident


def test_ram_and_the_gpu_hold_different_experts(tmp_path, new_device):
    """Neither holds them all, but together they do, so the disk is left alone."""
    model = mixed_sizes(tmp_path, layers=4)

    with gpu_runner(model, new_device(), slots=0.2, ram=0.7, **SIZES) as runner:
        rounds = []
        for _ in range(3):
            logits = [step(runner, [span_of(runner, 0, at, 1)], [TOKENS[at]]) for at in range(5)]
            rounds.append((np.concatenate(logits), runner.counters()))
        in_ram = np.concatenate([*runner.gpu.host.store.residency().values()]) == Tier.RAM
    (from_disk, first), _, (from_ram, last) = rounds
    assert np.array_equal(from_ram, from_disk)
    assert first.disk_reads > in_ram.sum()
    assert (last - first).ram_hits > (last - first).disk_reads == 0


def test_popularity_follows_the_gpus_totals_across_their_wrap(tiny):
    moe = load_model(tiny.gguf).layers[0].moes[0]
    popularity, tallies = Popularity([moe]), np.full(len(moe.experts), 2**32 - 5, np.uint32)
    popularity.floors(tallies.view(np.uint8))
    tallies = tallies + np.uint32(10**6) * (np.arange(len(tallies)) < moe.top_k)
    (floors,) = popularity.floors(tallies.view(np.uint8))
    assert np.allclose(floors[: moe.top_k], POPULARITY_TOKENS)
    assert np.allclose(floors[moe.top_k :], 0)


def limit_pinning(device, monkeypatch, most):
    """Returns the bytes that are pinned, by address."""
    pin, unpin, pinned = device.pin, device.unpin, {}

    def limited(address, nbytes, **options):
        if sum(pinned.values()) + nbytes > most:
            return None
        pinned[address] = nbytes
        return pin(address, nbytes, **options)

    monkeypatch.setattr(device, "pin", limited)
    monkeypatch.setattr(device, "unpin", lambda address: (pinned.pop(address), unpin(address)))
    return pinned


@pytest.mark.parametrize("pieces", [0, 3])
def test_under_a_pinning_limit_the_rest_of_ram_still_holds_experts(
    run, tiny, new_device, monkeypatch, pieces
):
    piece, device, said = 16 << 10, new_device(), []
    monkeypatch.setattr(host_tier, "PIECE_BYTES", piece)
    pinned = limit_pinning(device, monkeypatch, pieces * piece)
    model = load_model(tiny.gguf)
    with gpu_runner(model, device, slots=0, report=said.append, **SIZES) as runner:
        logits = prefill_then_decode(runner, TOKENS, STEPS)
        in_ram = np.concatenate([*runner.gpu.host.store.residency().values()]) == Tier.RAM
        assert in_ram.mean() >= 0.5
        assert sum(pinned.values()) == max(0, pieces - 1) * piece
    assert not pinned
    assert np.array_equal(logits, run(slots=0)[0])
    assert sum("refused to pin" in line for line in said) == 1


def test_a_failed_read_fails_one_step_and_leaves_no_bad_slot(tiny, new_device):
    whole = tiny.gguf.read_bytes()
    model = load_model(tiny.gguf)
    with gpu_runner(model, new_device(), slots=0.7, ram="least", **SIZES) as runner:
        os.truncate(tiny.gguf, model.layers[1].moes[0].experts.gate[0].data.offset)
        with pytest.raises(InferenceError, match=tiny.gguf.name):
            step(runner, [span_of(runner, 0, 0, 1)], [7])
        tiny.gguf.write_bytes(whole)
        after = step(runner, [span_of(runner, 0, 0, 1)], [7])
    with gpu_runner(model, new_device(), slots=0, **SIZES) as runner:
        assert np.array_equal(after, step(runner, [span_of(runner, 0, 0, 1)], [7]))


def test_layers_stream_only_with_slots_for_two(tmp_path):
    """Also where a prompt borrows less than one expert's bytes."""
    moes = [layer.moes[0] for layer in load_model(small_mixture(tmp_path).gguf).layers]
    size, experts = expert_sizes(moes)[0], len(moes[0].experts)
    for slots in range(experts, 3 * experts):
        layout = cut_slots(moes, slots * size + 256, lendable=256)
        assert layout.fits_two_layers(moes) == (slots >= 2 * experts)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9, 0.999])
def test_slots_fit_their_memory_and_waste_little(tmp_path, share):
    moes = [
        layer.moes[0]
        for quant_type in (QuantType.Q4_0, QuantType.Q8_0, QuantType.Q4_0, QuantType.Q4_0)
        for layer in load_model(TinyModel(tmp_path, "granitemoe", quant_type).gguf).layers
    ]
    sizes, lendable = expert_sizes(moes), 50_000
    nbytes = least_bytes(moes) + lendable + int(share * (sum(sizes) - least_bytes(moes)))
    layout = cut_slots(moes, nbytes, lendable)
    assert not layout.holds_all
    assert sum(layout.sizes) <= nbytes
    assert nbytes - sum(layout.sizes) < max(sizes) or len(layout.sizes) == len(sizes)
    assert layout.universal >= moes[0].top_k
    assert layout.sizes[: layout.universal] == [max(sizes)] * layout.universal
    assert layout.universal * max(sizes) <= nbytes - lendable
