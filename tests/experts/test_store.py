import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.expert_files import ExpertFile, resident, start_fetch

from headrace.errors import BudgetError, InferenceError
from headrace.experts.counters import TierCounters
from headrace.experts.layout import LayerShape, divide, full_slot_bytes, least_slot_bytes
from headrace.experts.store import ExpertStore

EVERY = list(range(8))


@pytest.fixture
def even_file(tmp_path):
    return ExpertFile(tmp_path / "even.bin", (5000,) * 4)


@pytest.mark.parametrize("slots", [1, 3, 12, None])
@pytest.mark.parametrize("options", [{}, {"direct": False, "may_map": False}])
def test_any_number_of_experts_pass_through_any_pool(file, open_store, slots, options):
    store = open_store(file, slots, **options)
    assert store.mapped == (slots is None and not options)
    for layer in [*file.layers] * 2:
        file.fetch_checked(store, layer, [5, *EVERY])
    assert store.counters().uses == 2 * 3 * 9


def test_hits_come_first_and_are_counted(file, open_store):
    store = open_store(file, 8)
    file.fetch_checked(store, 2, [6, 1])
    groups = file.fetch_checked(store, 2, [0, 1, 2, 6])
    assert {1, 3} <= set(groups[0])
    assert store.counters() == TierCounters(ram_hits=2, disk_reads=4, disk_bytes=4 * 27000)
    assert resident(store) == {0: set(), 2: {0, 1, 2, 6}, 4: set()}


@pytest.mark.parametrize("slots", [1, 2, 5])
def test_in_order_even_when_later_hits_fill_the_pool(file, open_store, slots):
    store = open_store(file, slots)
    file.fetch_checked(store, 2, EVERY[-slots:])
    groups = file.fetch_checked(store, 2, EVERY, in_order=True)
    assert [index for group in groups for index in group] == EVERY


@pytest.mark.parametrize("slots", [4, None])
def test_regions_are_page_aligned_and_hold_every_address(file, open_store, slots):
    store = open_store(file, slots)
    assert all(start % 4096 == size % 4096 == 0 for start, size in store.regions)
    for _, addresses in start_fetch(store, 2, EVERY):
        for address in addresses.ravel().tolist():
            assert any(start <= address <= start + size - 9000 for start, size in store.regions)


def test_a_mapped_store_has_fixed_addresses_and_maps_nothing_else(file, open_store):
    del file.layers[2]
    store = open_store(file)
    assert all(file.holds(4, expert, row) for expert, row in enumerate(store.addresses(4)))
    assert sum(size for _, size in store.regions) < 2 * 24 * 5000 + 4 * 65536
    assert len(store.regions) == 2


def test_a_store_whose_pages_are_pinned_answers_without_its_readers(file, open_store):
    store = open_store(file)
    store.assume_resident()
    layer, experts = next(iter(file.layers.items()))
    ids = np.arange(len(experts), dtype=np.int32)
    ((indices, addresses),) = store.fetch(layer, ids, np.ones(len(ids), np.float32), 1)
    assert (addresses == store.addresses(layer)[indices]).all()
    assert (store.counters().ram_hits, store.seconds().reading) == (len(ids), 0)


def test_the_often_used_outlast_the_recently_used(even_file, open_store):
    store = open_store(even_file, 3)
    for clock in range(1, 6):
        even_file.fetch_checked(store, 0, [7], clock)
    for expert in EVERY:
        even_file.fetch_checked(store, 2, [expert], 6)
        even_file.fetch_checked(store, 4, [expert], 6)
    assert resident(store)[0] == {7}


def test_old_use_fades(even_file, open_store):
    store = open_store(even_file, 2)
    even_file.fetch_checked(store, 0, [7], 1, heat=20)
    even_file.fetch_checked(store, 0, [1], 1000)
    even_file.fetch_checked(store, 2, [0], 1000)
    assert resident(store)[0] == {1}


def test_a_prompt_reads_each_expert_once_and_leaves_later_layers_alone(even_file, open_store):
    store = open_store(even_file, 12)
    even_file.fetch_checked(store, 6, [0, 1, 2], 1)
    for layer in (0, 2, 4):
        for _ in range(3):
            even_file.fetch_checked(store, layer, EVERY, 5000, heat=0.001)
    assert store.counters().disk_reads == 3 + 3 * 8
    assert resident(store)[6] == {0, 1, 2}


def test_a_guess_is_read_ahead_and_counts_as_a_read_when_used(even_file, open_store):
    store = open_store(even_file, 4)
    even_file.fetch_checked(store, 0, [0, 1])
    store.prefetch(2, np.array([4, 5, 6], np.int32))
    deadline = time.monotonic() + 60
    while len(resident(store)[2]) < 2 and time.monotonic() < deadline:
        time.sleep(0.005)
    assert resident(store) == {0: {0, 1}, 2: {4, 5}, 4: set(), 6: set()}
    even_file.fetch_checked(store, 2, [4])
    assert store.counters() == TierCounters(disk_reads=3, disk_bytes=4 * 15000)


def test_an_abandoned_fetch_does_not_hold_the_pool_for_ever(file, open_store):
    store = open_store(file, 2)
    abandoned = start_fetch(store, 2, EVERY)
    next(abandoned)
    file.fetch_checked(store, 0, EVERY)
    with pytest.raises(InferenceError, match="same expert slots"):
        next(abandoned)


def test_misuse_is_an_error_not_a_crash(file, open_store):
    with pytest.raises(BudgetError, match="--ram"):
        ExpertStore(file.layers, 1000)
    store = open_store(file, 2)
    for layer, experts in ((1, [0]), (0, [8]), (0, [-1])):
        with pytest.raises(ValueError, match="has no"):
            start_fetch(store, layer, experts)
    running = start_fetch(store, 0, EVERY)
    store.close()
    with pytest.raises(InferenceError, match="closed"):
        next(running)


requests = st.tuples(
    st.sampled_from([0, 2, 4]),
    st.lists(st.integers(0, 7), max_size=12),
    st.sampled_from(["fetch", "in order", "abandon", "guess"]),
)


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(share=st.floats(0, 1), requests=st.lists(requests, max_size=12))
def test_any_sequence_of_requests_gets_the_right_bytes_within_the_budget(file, share, requests):
    budget = max(least_slot_bytes(file.layers, 1), int(share * full_slot_bytes(file.layers)))
    store = ExpertStore(file.layers, budget, may_map=False, queue_depth=3)
    assert sum(size for _, size in store.regions) <= budget + 65536
    for clock, (layer, experts, kind) in enumerate(requests):
        if kind == "abandon":
            next(start_fetch(store, layer, experts, clock), None)
        elif kind == "guess":
            store.prefetch(layer, np.array(experts, np.int32))
        else:
            file.fetch_checked(store, layer, experts, clock, in_order=kind == "in order")
    store.close()


@settings(derandomize=True, deadline=None)
@given(
    sizes=st.lists(st.integers(1, 50), min_size=1, max_size=12),
    experts=st.integers(1, 64),
    share=st.floats(0, 1.2),
)
def test_slot_classes_keep_the_budget_and_hold_a_whole_layer_when_it_fits(sizes, experts, share):
    budget = max(max(sizes), int(share * experts * sum(sizes)))
    classes = divide([LayerShape(experts, size) for size in sizes], budget)
    assert classes == sorted(classes)
    assert sum(size * slots for size, slots in classes) <= budget
    assert classes[-1].size == max(sizes)
    assert classes[-1].slots >= min(experts, budget // max(sizes))


def test_unequal_experts_waste_little():
    sizes = [1_900_544] * 36 + [2_039_808] * 3 + [2_301_952]
    classes = divide([LayerShape(256, size) for size in sizes], 4 << 30)
    perfect = (4 << 30) / np.mean(sizes)
    assert sum(slots for _, slots in classes) > 0.975 * perfect
