"""Each part of a machine moves the estimate where, and only where, the plan leans on it."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.tiny_models import quick_model

from headrace.backends.cuda.probe import GpuRates
from headrace.cli.main import main
from headrace.planner import EngineArgs, make_plan
from headrace.planner.machine import Machine
from headrace.planner.speed import estimate
from headrace.platform.gpus import Gpu
from headrace.platform.memory import Memory
from headrace.platform.processors import Processors
from headrace.sizes import GIB

DESKTOP = Machine(
    Memory(128 * GIB, 120 * GIB), Processors(16, 8), gpus=(Gpu("Card", 80 * GIB, 80 * GIB, (8, 9)),)
)


def rates(cpu=1.0, disk=1.0, link=1.0, gpu=1.0):
    return SimpleNamespace(
        memory=50e9 * cpu,
        decode=lambda quant_type: 40e9 * cpu,
        prefill=lambda quant_type: 500e9 * cpu,
        disk=3e9 * disk,
        gpu=GpuRates(25e9 * link, 500e9 * gpu, 30e12 * gpu),
    )


@pytest.mark.parametrize(
    ("model", "budgets", "in_prefill", "in_decode"),
    [
        ("moe", {"device": "cpu"}, "cpu", "cpu"),
        ("moe", {"device": "cpu", "ram": 12 * GIB}, "cpu disk", "cpu disk"),
        ("moe", {}, "gpu", "gpu"),
        ("moe", {"vram": 16 * GIB, "exact": True}, "link gpu", "link gpu"),
        ("moe", {"vram": 16 * GIB, "ram": 8 * GIB, "exact": True}, *["disk link gpu"] * 2),
        ("dense", {"vram": 8 * GIB}, "cpu link gpu", "cpu gpu"),
    ],
)
def test_only_the_parts_in_use_count(request, model, budgets, in_prefill, in_decode):
    plan = make_plan(request.getfixturevalue(model), DESKTOP, EngineArgs(**budgets))
    usual = estimate(plan, rates())
    for part in "cpu", "disk", "link", "gpu":
        slowed = estimate(plan, rates(**{part: 0.01}))
        assert (slowed.prefill_tok_s < usual.prefill_tok_s) == (part in in_prefill), part
        assert (slowed.decode_tok_s < usual.decode_tok_s) == (part in in_decode), part


@pytest.mark.parametrize(("held", "measured"), [(0.08, 0.486), (0.29, 0.195), (0.73, 0.030)])
def test_a_token_misses_as_many_experts_as_the_yardstick_was_measured_to(moe, held, measured):
    plan = make_plan(moe, DESKTOP, EngineArgs(device="cpu", speculate="off"))
    moes, slow = plan.host.moes, rates(disk=1e-3)
    all_bytes = sum(len(layer.experts) * layer.experts.expert_bytes for layer in moes)
    token_bytes = sum(layer.top_k * layer.experts.expert_bytes for layer in moes)
    host = replace(plan.host, slot_bytes=int(held * all_bytes))
    plan = replace(plan, stages=(replace(plan.stages[0], placement=host),))
    read = slow.disk / estimate(plan, slow).decode_tok_s
    assert read / token_bytes == pytest.approx(measured, rel=0.1)


def test_the_cpus_share_makes_up_for_a_slow_link(moe):
    plan, slow = make_plan(moe, DESKTOP, EngineArgs(vram=16 * GIB)), rates(link=0.1)
    alone = estimate(replace(plan, cpu_share=0.0), slow)
    assert estimate(plan, slow).decode_tok_s > 1.5 * alone.decode_tok_s


def test_no_cpu_frees_a_step_from_the_link(moe):
    plan, slow = make_plan(moe, DESKTOP, EngineArgs(vram=8 * GIB)), rates(cpu=1e3, link=1e-3)
    alone = estimate(replace(plan, cpu_share=0.0), slow)
    assert estimate(plan, slow).decode_tok_s == pytest.approx(10 * alone.decode_tok_s, rel=0.1)


def test_plan_estimates_for_this_machine_alone(tmp_path, capsys):
    def planned(*options):
        with pytest.raises(SystemExit, match="0"):
            main(["plan", str(model), "--ram", "2GiB", "--device", "cpu", "--json", *options])
        return json.loads(capsys.readouterr().out)["estimate"]

    model = quick_model(tmp_path, "qwen3moe")
    assert min(planned().values()) > 0
    assert planned("--elsewhere") is None
