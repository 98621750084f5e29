"""An open context grows to the trained length, where short requests lose nothing by that."""

from dataclasses import replace

import pytest
from support.plans import DESKTOP, check, plan
from support.synthetic import hollow
from support.tiny_models import load_model

from headrace.sizes import GIB, MIB


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Ten layers of the yardstick, two of them with attention: 1 GiB for the trained context."""
    return load_model(hollow(tmp_path_factory.mktemp("model"), "yardstick", "--layers=10"))


def test_with_room_to_spare_it_is_the_trained_one(model):
    for made in plan(model), plan(model, DESKTOP):
        check(made, model)
        assert made.capacity.context == model.trained_context == 262144
    assert plan(model, shares_memory=True).capacity.context == 32768


@pytest.mark.parametrize("memory", ["ram", "vram"])
def test_it_never_costs_a_memory_the_experts_that_it_holds(model, memory):
    options = {"spare_states": 0, "device": "cpu" if memory == "ram" else "cuda"}
    usual = getattr(plan(model, DESKTOP, context=32768, **options), memory)
    for spare, context in (MIB, 32768), (500 * MIB, 131072):
        made = plan(model, DESKTOP, **options, **{memory: usual.planned + spare})
        account = getattr(made, memory)
        assert account.slot_bytes == account.footprint.full_slot_bytes
        assert made.capacity.context == context


def test_a_gpu_that_lacks_experts_takes_what_leaves_its_prompts_as_fast(model):
    contexts = []
    for vram in int(3.6 * GIB), 6 * GIB:
        made, usual = (plan(model, DESKTOP, vram=vram, context=n) for n in (None, 32768))
        check(made, model)
        longer = {
            key: getattr(made.capacity, key) for key in ("context", "pages", "lingering_pages")
        }
        assert made.capacity == replace(usual.capacity, **longer)
        rooms = [each.vram.slot_bytes + each.vram.footprint.kv for each in (made, usual)]
        assert rooms[0] == pytest.approx(rooms[1], abs=MIB)
        assert not any("needs more --vram" in note for note in made.notes)
        contexts.append(made.capacity.context)
    assert 32768 < contexts[0] < contexts[1] == 262144
