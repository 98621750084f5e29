"""Where `--speculate auto` loads the MTP block, on the yardstick's shapes."""

from functools import partial

import pytest
from support import plans
from support.plans import DESKTOP, check
from support.synthetic import hollow
from support.tiny_models import load_model

from headrace.sizes import GIB

plan = partial(plans.plan, speculate="auto")


@pytest.fixture(scope="module")
def yardstick(tmp_path_factory):
    return load_model(hollow(tmp_path_factory.mktemp("yardstick"), "yardstick", "--mtp"))


@pytest.mark.parametrize(
    ("options", "drafts"),
    [
        ({}, True),
        ({"vram": 24 * GIB}, True),
        ({"ram": 6 * GIB}, True),  # the GPU holds them all
        ({"device": "cpu"}, True),
        *(({"vram": size * GIB}, False) for size in (20, 16, 12, 8)),
        ({"device": "cpu", "ram": 16 * GIB}, False),
    ],
)
def test_the_block_is_loaded_only_where_every_expert_fits_beside_it(yardstick, options, drafts):
    made, plain = (plan(yardstick, DESKTOP, **options, speculate=how) for how in ("auto", "off"))
    check(made, yardstick)
    assert made.drafts_with_mtp == drafts
    assert [one.account.least for one in made.stages] == [one.account.least for one in plain.stages]
    assert ("--speculate mtp loads it" in made.notes[-1]) != drafts
    assert drafts or made.stages == plain.stages


def test_the_block_never_costs_a_memory_its_last_expert(yardstick):
    just_enough = plan(yardstick, DESKTOP, speculate="off", context=32768).vram.planned
    assert not plan(yardstick, DESKTOP, vram=just_enough).drafts_with_mtp


def test_a_batchs_drafts_take_only_spare_memory(yardstick):
    batch = partial(plan, yardstick, DESKTOP, sequences=8, speculate="mtp")
    roomy, tight = batch(), batch(vram=20 * GIB)
    assert (roomy.capacity.step_rows, roomy.capacity.trail_slots) == (32, 24)
    assert (tight.capacity.step_rows, tight.capacity.trail_slots) == (8, 3)


def test_a_model_without_a_block_is_planned_as_without_speculation(dense):
    assert plan(dense, DESKTOP) == plan(dense, DESKTOP, speculate="off")
