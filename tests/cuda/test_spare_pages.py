"""Experts in the KV pages that no sequence has."""

import numpy as np
import pytest
from support.cuda import gpu_runner, small_mixture
from support.forward import prefill, step
from support.tiny_models import load_model, random_tokens

from headrace.backends.cuda.offload.residency import ENTRY
from headrace.backends.cuda.offload.spare_pages import SparePages
from headrace.backends.protocol import Span

TOKENS = random_tokens(70)


def test_a_slot_has_room_exactly_while_every_page_under_it_is_free():
    arrays, random = [(1 << 20, 40 * 1000), (2 << 20, 40 * 3072)], np.random.default_rng(0)
    spare = SparePages(arrays, 40, [2560, 2560, 4096], most=45)
    sizes = spare.capacities
    assert len(spare) == 45 and 0.25 < np.mean(sizes == 4096) < 0.42
    starts, ends = np.sort(spare.addresses), np.sort(spare.addresses + sizes)
    assert (ends[:-1] <= starts[1:]).all() and not (starts % 256).any()
    for _ in range(20):
        taken = random.choice(40, 6)
        spare.mark(range(40), taken=False)
        spare.mark(taken, taken=True)
        pages = [(at + p * (n // 40), at + (p + 1) * (n // 40)) for at, n in arrays for p in taken]
        for address, size, capacity in zip(spare.addresses, sizes, spare.capacities, strict=True):
            overlaps = any(start < address + size and address < end for start, end in pages)
            assert capacity == (0 if overlaps else size)


def experts_in_pages(runner):
    slots = runner.gpu.slots
    nbytes = ENTRY.itemsize * len(slots.moes) * slots.experts
    entries = runner.gpu.launcher.device.download(slots.tables.entries, nbytes).view(ENTRY)
    return (entries["slot"] >= slots.arguments(0)["slot_count"] - len(slots.spare_pages)).sum()


def conversation(runner):
    """A page that holds experts is first written by a prompt, a step, a copy and an import."""
    logits, held = [], []

    def steps(pages, *positions):
        held.append(experts_in_pages(runner))
        logits.extend(step(runner, [Span(at, 1, pages, 0)], [TOKENS[at]]) for at in positions)

    def fill_the_slots():
        logits.append(prefill(runner, TOKENS[:64]))  # in page 4

    fill_the_slots()
    steps((4, 3), 64)
    runner.pages.copy(3, 2)
    runner.pages.export(4, page := np.empty(runner.pages.unit_bytes, np.uint8))
    runner.pages.import_(1, page)
    steps((1, 2), 65)
    steps((4, 3), 65)
    runner.gpu.borrow_pages([0, 1, 2, 3])
    fill_the_slots()
    steps((4, 3), 64)  # as the last step had them
    steps((4, 3), 65)
    return np.concatenate(logits), held


@pytest.mark.parametrize("ram", ["all", pytest.param(0.5, marks=pytest.mark.slow)])
def test_pages_hold_experts_until_they_are_written_and_again_once_free(new_device, tmp_path, ram):
    model = load_model(small_mixture(tmp_path, num_local_experts=32).gguf)
    sizes = {"sequences": 1, "context": 320, "chunk": 64}
    with gpu_runner(model, new_device(), **sizes) as runner:
        expected, _ = conversation(runner)
    with gpu_runner(model, new_device(), slots=0.3, ram=ram, spare_pages=True, **sizes) as runner:
        logits, held = conversation(runner)
    assert np.array_equal(logits, expected)
    assert held[1] < held[0] and max(held[2], held[4]) < held[3]
