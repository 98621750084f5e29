import json
import re
from dataclasses import replace

import pytest
from support.fake_driver import install_driver
from support.plans import CARD, LAPTOP, check
from support.tiny_models import TinyModel, load_model

from headrace.cli.main import main
from headrace.cli.options import parse_engine_options
from headrace.errors import DeviceError, RequestError
from headrace.planner import DoesNotFit, EngineArgs, make_plan, probe_machine
from headrace.planner.engine_args import parse_vram
from headrace.platform.gpus import find_gpus
from headrace.sizes import GIB, MIB


def plan(model, vram, device=None, card=CARD, **options):
    device = device or ",".join(f"cuda:{n}" for n in range(len(vram.split(","))))
    engine_args = EngineArgs(device, vram=parse_vram(vram), **options)
    gpus = tuple(replace(card, ordinal=ordinal) for ordinal in engine_args.ordinals)
    made = make_plan(model, replace(LAPTOP, gpus=gpus), engine_args)
    check(made, model)
    return made


def test_layers_follow_the_budgets_and_each_gpu_has_its_own_tier(moe):
    made = plan(moe, "18GiB,9GiB")
    assert [(gpu.device, gpu.layers) for gpu in made.gpus] == [("cuda:0", 6), ("cuda:1", 2)]
    assert [gpu.account.budget for gpu in made.gpus] == [18 * GIB, 9 * GIB]
    assert "cuda:0 runs 6 layers, then cuda:1 runs 2 layers." in made.notes
    assert made.gpus[0].host_slot_bytes > 2 * made.gpus[1].host_slot_bytes > 0


def test_passes_are_short_enough_to_pipeline_unless_each_reads_the_disk(moe):
    assert plan(moe, "40GiB,40GiB").capacity.pass_tokens == 2048
    assert 2048 < plan(moe, "8GiB,8GiB").capacity.pass_tokens <= 8192
    from_disk = plan(moe, "8GiB,8GiB", ram=12 * GIB)
    assert from_disk.capacity.pass_tokens > 8192 and from_disk.ram.planned == 12 * GIB


def test_the_cpu_gets_only_what_no_gpu_has_room_for(dense):
    assert not plan(dense, "7GiB,7GiB,7GiB", context=4096).host_layers
    made = plan(dense, "6GiB,6GiB", context=4096)
    assert made.host_layers and [bool(gpu.placement.streamed) for gpu in made.gpus] == [True, False]
    assert all(gpu.account.budget - gpu.account.planned < 400 * MIB for gpu in made.gpus)


def test_a_refusal_names_sizes_that_work(moe):
    with pytest.raises(DoesNotFit, match="--vram 8GiB,600MiB") as refusal:
        plan(moe, "8GiB,600MiB")
    plan(moe, re.search(r"use --vram (\S+,\S+) or more", str(refusal.value))[1])


def test_a_gpu_that_is_named_twice_is_not_counted_twice(moe):
    made = plan(moe, "16GiB", "cuda:1,cuda:1", replace(CARD, free_bytes=20 * GIB))
    assert [gpu.account.budget for gpu in made.gpus] == [10 * GIB] * 2


def test_no_cut_falls_between_layers_that_share_a_cache(tmp_path):
    model = load_model(TinyModel(tmp_path, "gemma4-e").gguf)
    most = len(model.cuts)
    assert most < len(model.layers)
    made = plan(model, ",".join(["2GiB"] * most))
    caches = [cache for gpu in made.gpus for cache in gpu.placement.stage.caches]
    assert len(caches) == len(set(caches))
    with pytest.raises(RequestError, match=f"{most} GPUs at most"):
        plan(model, ",".join(["2GiB"] * (most + 1)))


def test_gpus_are_found_by_number(moe, monkeypatch):
    install_driver(monkeypatch, cards=2)
    assert [gpu.ordinal for gpu in find_gpus()] == [0, 1]
    second, third = EngineArgs("cuda:1"), EngineArgs("cuda:0,cuda:2")
    assert [gpu.device for gpu in make_plan(moe, probe_machine(second), second).gpus] == ["cuda:1"]
    with pytest.raises(DeviceError, match="cuda:2 cannot be used: no GPU has that number"):
        make_plan(moe, probe_machine(third), third)


def test_options_read_as_typed():
    typed = parse_engine_options("--device 'cuda:1, cuda:0' --vram '8 GB, 7.5G'")
    assert (typed.ordinals, typed.vrams) == ((1, 0), (8 * GIB, 7.5 * GIB))
    assert parse_engine_options("--device cuda:0,cuda:1 --vram 8G").vrams == (8 * GIB,) * 2
    for line in "--device cuda:0,1", "--device cuda:0,cpu", "--device cuda:", "--vram 7,5G":
        with pytest.raises(RequestError, match="cuda:0,cuda:1"):
            parse_engine_options(line)


def test_plan_shows_each_gpu(moe_path, capsys):
    def shown(*options):
        with pytest.raises(SystemExit, match="0"):
            main(["plan", moe_path, "--elsewhere", "--ram=64G", "--device=cuda:0,cuda:1", *options])
        return capsys.readouterr().out

    assert re.search(
        r"RAM +cuda:0 +cuda:1\n.*Budget +64GiB +8GiB +12GiB", shown("--vram=8G,12G"), re.S
    )
    plan = json.loads(shown("--vram=8G", "--json"))
    assert [gpu["vram"]["budget"] for gpu in plan["gpus"]] == [8 * GIB] * 2
    assert plan["vram"]["budget"] == 16 * GIB
