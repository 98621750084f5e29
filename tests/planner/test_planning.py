import json
import re
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.fake_machine import container, large_host
from support.plans import CARD, DESKTOP, LAPTOP, check, plan
from support.tiny_models import TinyModel, load_model, quick_model

from headrace.backends.cuda.offload.slot_layout import full_bytes
from headrace.cli.main import main
from headrace.errors import BudgetError, DeviceError, RequestError
from headrace.experts.layout import full_slot_bytes
from headrace.planner import DoesNotFit, EngineArgs, make_plan, probe_machine
from headrace.planner.needs import experts_of
from headrace.platform.gpus import Gpu
from headrace.platform.memory import Memory
from headrace.sizes import GIB, MIB, parse_size


def test_with_room_to_spare_everything_is_resident_and_nothing_gives(moe):
    made = plan(moe)
    check(made, moe)
    assert made.notes == ("Running on the CPU (8 threads), because no NVIDIA GPU was found.",)
    sizes = made.capacity
    assert (sizes.context, sizes.pass_tokens, sizes.chunk, sizes.state_slots) == (
        262144,
        512,
        512,
        65,
    )
    assert made.host.slot_bytes == made.ram.footprint.full_slot_bytes


def test_a_gpu_that_holds_every_expert_reads_short_prompts_in_steps(moe):
    choices = {}, {"exact": True}, {"vram": 16 * GIB}
    assert [plan(moe, DESKTOP, **options).capacity.step_rows for options in choices] == [32, 8, 8]


def test_snapshots_for_many_chats_take_spare_ram_and_little_of_the_experts(moe):
    beside_a_gpu = plan(moe, DESKTOP, vram=16 * GIB)
    assert (beside_a_gpu.capacity.state_slots, beside_a_gpu.capacity.ram_state_slots) == (5, 60)
    assert beside_a_gpu.ram.footprint.state > 11 * beside_a_gpu.vram.footprint.state
    alone, server = (plan(moe, ram=16 * GIB, sequences=n) for n in (1, 2))
    assert alone.capacity.pass_tokens == alone.capacity.context
    assert alone.capacity.state_slots == 5 and server.capacity.state_slots > 10
    assert server.host.slot_bytes > 0.92 * alone.host.slot_bytes


def test_a_gpu_is_preferred_and_gets_large_chunks(moe):
    made = plan(moe, DESKTOP, vram=16 * GIB, exact=True, cpu_share=0.5)
    check(made, moe)
    assert (made.device, made.host_layers, made.cpu_share) == ("cuda", 0, 0)
    assert (made.capacity.chunk, made.capacity.pass_tokens) == (4096, 32768)
    assert made.vram.planned == 16 * GIB
    assert plan(moe, DESKTOP).notes == (
        "Running on Card, the fastest device here.",
        "The GPU holds every expert of its layers.",
    )


def test_a_window_gives_way_to_the_layer_of_experts_that_it_is_for(moe):
    moe_layers = moe.stages()[0].moes

    def kept_layers(made):
        lent = made.vram.footprint.full_slot_bytes - full_bytes(moe_layers)
        return (made.vram.slot_bytes - lent) // full_bytes(moe_layers[:1])

    roomy = plan(moe, DESKTOP, vram=16 * GIB, spare_states=0, chunk=2048, context=32768)
    lent = roomy.vram.footprint.full_slot_bytes - full_bytes(moe_layers)
    assert (roomy.capacity.pass_tokens, kept_layers(roomy)) == (32768, 2)
    for layers in 1, 2:
        budget = roomy.vram.footprint.fixed + lent + layers * full_bytes(moe_layers[:1])
        made = plan(moe, DESKTOP, vram=budget - 100 * MIB, spare_states=0, chunk=2048)
        check(made, moe)
        assert (made.capacity.pass_tokens, kept_layers(made)) == (16384, layers)


def test_a_smaller_context_is_announced_and_a_given_one_is_kept(moe):
    budget = plan(moe).ram.least + 250 * MIB
    made = plan(moe, ram=budget)
    assert 2048 <= made.capacity.context < 32768
    assert f"{made.capacity.context:,} tokens instead of 32,768" in made.notes[-1]
    given = plan(moe, ram=budget, context=20000, chunk=48)
    assert (given.capacity.context, given.capacity.chunk, len(given.notes)) == (20000, 48, 1)


def test_more_ram_goes_to_the_experts_as_well_as_to_the_context(moe):
    least = plan(moe).ram.least
    plans = [plan(moe, ram=least + more * 256 * MIB) for more in range(1, 9)]
    slots = [made.ram.slot_bytes for made in plans]
    assert slots == sorted(set(slots))
    assert all(made.ram.slot_bytes > made.ram.footprint.kv for made in plans)
    contexts = [made.capacity.context for made in plans]
    assert contexts == sorted(contexts) and contexts[0] < contexts[-1]


def test_as_few_layers_as_possible_go_to_the_cpu(dense):
    made = plan(dense, DESKTOP, vram=8 * GIB)
    check(made, dense)
    assert 0 < made.host_layers < 64 and made.capacity.context == 32768
    assert f"the CPU runs the first {made.host_layers}" in made.notes[1]
    assert 8 * GIB - made.vram.planned < 500 * MIB


def test_the_cpus_dense_layers_stream_unless_that_slows_decoding_much(dense):
    small = plan(dense, DESKTOP, vram=8 * GIB)
    assert small.layer_buffers == 2 and small.capacity.pass_tokens >= 4096
    assert "stream through the GPU" in " ".join(small.notes)
    check(small, dense)
    whole = plan(dense, DESKTOP, context=8192, chunk=512, spare_states=0).vram.footprint.fixed
    nearly = plan(dense, DESKTOP, context=8192, chunk=512, vram=whole - 100 * MIB)
    assert (nearly.host_layers, nearly.layer_buffers) == (1, 0)
    budgets = range(whole - 4 * GIB, whole, 256 * MIB)
    buffers = [plan(dense, DESKTOP, context=8192, chunk=512, vram=v).layer_buffers for v in budgets]
    assert set(buffers) == {0, 1, 2}


def test_layers_that_share_a_cache_never_go_to_the_cpu(tmp_path):
    model = load_model(TinyModel(tmp_path, "gemma4-e", intermediate_size=16384).gguf)
    sizes = {"context": 256, "chunk": 64, "spare_states": 0}
    whole = plan(model, DESKTOP, **sizes).vram.footprint.fixed
    assert plan(model, DESKTOP, vram=whole - 8 * MIB, **sizes).host_layers == 1
    with pytest.raises(BudgetError):
        plan(model, DESKTOP, vram=whole - 20 * MIB, **sizes)


def test_the_context_gives_way_before_layers_leave_the_gpu(dense):
    whole = plan(dense, DESKTOP, context=16384, chunk=512, spare_states=0, exact=True).vram.planned
    made = plan(dense, DESKTOP, vram=whole)
    assert (made.host_layers, made.capacity.context) == (0, 16384)


def test_ram_is_shared_between_the_cpus_layers_and_the_tier_behind_the_gpu(moe):
    made = plan(moe, DESKTOP, vram=4 * GIB, ram=12 * GIB)
    check(made, moe)
    assert made.host_layers and min(made.host.slot_bytes, made.gpus[0].host_slot_bytes) > GIB
    assert made.ram.planned == 12 * GIB


def test_speculation_gets_its_block_and_state_slots(moe, dense):
    plain, drafting = plan(moe), plan(moe, speculate="mtp")
    assert drafting.host.stage.mtp_step and not plain.host.stage.mtp_step
    assert drafting.capacity.state_slots == plain.capacity.state_slots + 3
    with pytest.raises(RequestError, match="no MTP block"):
        plan(dense, speculate="mtp")


def test_the_cpu_is_never_a_silent_fallback(moe):
    broken = replace(LAPTOP, gpus=(replace(CARD, problem="install the extra"),))
    assert "Card cannot be used: install the extra" in plan(moe, broken).notes[0]
    crowded = replace(LAPTOP, gpus=(replace(CARD, free_bytes=GIB),))
    made = plan(moe, crowded)
    assert made.device == "cpu" and "the GPU has 1GiB free" in made.notes[0]
    for engine_args in ({"device": "cuda"}, {"vram": 8 * GIB}):
        for machine, error in (
            (LAPTOP, DeviceError),
            (broken, DeviceError),
            (crowded, BudgetError),
        ):
            with pytest.raises(error):
                plan(moe, machine, **engine_args)


def test_the_ram_that_a_plan_names_is_what_holds_every_expert(moe):
    assert "streaming needs more --vram" in plan(moe, DESKTOP, vram=8 * GIB).notes[-1]
    short = plan(moe, DESKTOP, vram=16 * GIB, ram=4 * GIB)
    named = parse_size(re.search(r"from disk when needed; --ram (\S+) would", short.notes[-1])[1])
    enough = plan(moe, DESKTOP, vram=16 * GIB, ram=named)
    assert enough.gpus[0].host_slot_bytes >= full_slot_bytes(experts_of(enough.gpus[0].placement))
    assert "fetches them ahead" in enough.notes[-1]
    assert "holds the others" in plan(moe, DESKTOP, vram=16 * GIB, ram=int(0.98 * named)).notes[-1]


def test_a_card_with_a_display_keeps_room_for_it(moe):
    card = Gpu("Card", 7 * GIB, 8 * GIB, (8, 9))
    headless, desktop = (
        replace(LAPTOP, gpus=(replace(card, has_display=on),)) for on in (False, True)
    )
    assert plan(moe, headless).vram.budget == 7 * GIB - 256 * MIB
    assert plan(moe, headless, vram=8 * GIB).vram.budget == 7 * GIB
    by_default, greedy = plan(moe, desktop), plan(moe, desktop, vram=8 * GIB)
    assert by_default.vram.budget == 6 * GIB and "drives a display" in by_default.notes[1]
    assert greedy.vram.budget == 7 * GIB - 256 * MIB and "display keeps" in greedy.notes[1]


@pytest.mark.parametrize("asked", [{}, {"ram": 16 * GIB}, {"ram": 16 * GIB, "vram": 8 * GIB}])
def test_unified_memory_is_counted_once(moe, asked):
    memory = Memory(64 * GIB, 60 * GIB)
    gpu = Gpu("Spark", memory.available, memory.total, (12, 1), unified=True)
    made = plan(moe, replace(LAPTOP, memory=memory, gpus=(gpu,)), **asked)
    check(made, moe)
    assert (made.device, made.host_layers) == ("cuda", 0) and "the two share" in made.notes[1]
    assert made.ram.budget + made.vram.budget <= asked.get("ram", memory.available)
    assert made.vram.budget <= asked.get("vram", memory.available)
    assert ("holds every expert" in made.notes[-1]) == (not asked)
    if asked == {"ram": 16 * GIB}:
        assert made.gpus[0].host_slot_bytes < GIB and made.vram.planned > 14 * GIB


def test_swap_is_never_planned_into(moe):
    machine = replace(LAPTOP, memory=Memory(16 * GIB, 10 * GIB, swap=64 * GIB))
    made = plan(moe, machine, ram=24 * GIB)
    assert 9 * GIB < made.ram.planned <= 10 * GIB
    assert "--ram 24GiB is more than is free" in made.notes[1] and "swapping" in made.notes[1]


def test_a_containers_limit_is_kept_or_refused_with_numbers(moe, tmp_path, monkeypatch):
    large_host(monkeypatch)
    engine_args = EngineArgs(device="cpu")
    roomy = container(tmp_path, 2, 8 * GIB, used=8 * GIB, cache=8 * GIB - MIB)
    machine = replace(probe_machine(engine_args, roomy), resident=50 * MIB)
    assert 7 * GIB < make_plan(moe, machine, engine_args).ram.planned < 8 * GIB
    machine = replace(
        probe_machine(engine_args, container(tmp_path, 2, 2 * GIB)), resident=50 * MIB
    )
    with pytest.raises(BudgetError, match=r"needs [\d.]+GiB of RAM.*container's limit is 2GiB"):
        make_plan(moe, machine, engine_args)


def test_what_the_process_holds_already_counts(moe):
    lean = plan(moe, ram=8 * GIB)
    heavy = plan(moe, replace(LAPTOP, resident=2 * GIB), ram=8 * GIB)
    assert heavy.ram.least - lean.ram.least > 1.7 * GIB


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    ram=st.integers(100, 9000),
    vram=st.none() | st.integers(500, 7000),
    context=st.none() | st.integers(1, 100_000),
    chunk=st.none() | st.integers(1, 3000),
    sequences=st.sampled_from([1, 12]),
)
def test_a_plan_keeps_its_budgets_and_a_refusal_names_ones_that_work(
    moe, ram, vram, context, chunk, sequences
):
    engine_args = EngineArgs(
        "cuda" if vram else "cpu", ram * MIB, vram and vram * MIB, None, context, chunk
    )
    engine_args = replace(engine_args, sequences=sequences)
    try:
        made = make_plan(moe, DESKTOP, engine_args)
    except DoesNotFit as refusal:
        remedies = str(refusal).rpartition("): ")[2].split("; or else ")
        for remedy in remedies:
            budgets = {name: parse_size(n) for name, n in re.findall(r"--(v?ram) (\S+)", remedy)}
            check(make_plan(moe, DESKTOP, replace(engine_args, **budgets)), moe)
    else:
        check(made, moe)
        check(make_plan(moe, DESKTOP, replace(engine_args, ram=made.ram.least)), moe)
        with pytest.raises(DoesNotFit):
            make_plan(moe, DESKTOP, replace(engine_args, ram=made.ram.least - 5 * MIB))
        if vram:
            check(make_plan(moe, DESKTOP, replace(engine_args, vram=made.vram.least)), moe)


def test_the_context_defaults_to_a_shorter_trained_one(tmp_path):
    model = load_model(quick_model(tmp_path, "llama", max_position_embeddings=300))
    assert (plan(model).capacity.context, len(plan(model).notes)) == (300, 1)
    assert "trained on 300 tokens" in plan(model, context=301).notes[1]


@pytest.mark.parametrize(
    "engine_args",
    [{"device": "tpu"}, {"threads": 0}, {"context": 1.5}, {"device": "cpu", "vram": GIB}],
)
def test_senseless_wishes_are_refused(engine_args):
    with pytest.raises(RequestError):
        EngineArgs(**engine_args)


def test_the_command_shows_the_nearest_plan_before_it_refuses(moe_path, capsys):
    with pytest.raises(SystemExit) as exit:
        main(["plan", moe_path, "--device=cpu", "--ram=1G", "--json"])
    output, errors = capsys.readouterr()
    shown = json.loads(output)
    parts = "dense", "kv", "state", "workspace", "runtime", "slots"
    assert sum(shown["ram"][part] for part in parts) == shown["ram"]["planned"] > GIB
    assert exit.value.code == 1 and not shown["fits"]
    assert errors.count("\n") == 1 and "does not fit --ram 1GiB" in errors


def test_a_model_that_the_gpu_has_no_kernel_for_runs_on_the_cpu(tmp_path):
    model = load_model(TinyModel(tmp_path, "qwen3", head_dim=80).gguf)
    made = plan(model, DESKTOP)
    assert made.device == "cpu" and "no kernel for attention heads of 80" in made.notes[0]
    with pytest.raises(DeviceError, match="heads of 80"):
        plan(model, DESKTOP, device="cuda")
