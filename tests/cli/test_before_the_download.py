"""`plan` from a hub model's headers, and the checks that spare a useless download."""

import json
import shutil
from dataclasses import replace

import pytest
from support.mock_hub import files_in, mock_hub
from support.tiny_models import TinyModel

from headrace import LLM, BudgetError
from headrace.checkpoint.quant_types import QuantType
from headrace.planner.quantisations import Candidate, recommend
from headrace.sizes import GIB, KIB

LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
QUANTS = "Q4_0", "Q8_0", "F32"
FIXED = "--device", "cpu", "--ram", "4GiB", "--elsewhere"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in "gguf", "split", "llama":
        (folder / name).mkdir()
    for quant in QUANTS:
        TinyModel(folder, "qwen3moe", QuantType[quant]).write_gguf(f"gguf/m-{quant}.gguf")
    TinyModel(folder, "qwen35moe").write_gguf("split/m-F32.gguf", shards=3)
    TinyModel(folder, "llama", rope_scaling=LLAMA_3).write_gguf("llama/m-F32.gguf")
    TinyModel(folder, "qwen35moe").write_safetensors("plain", shards=2)
    return folder


@pytest.fixture
def hub(local, tmp_path, monkeypatch):
    # A budget covers the whole process, and this one may hold other tests' models.
    monkeypatch.setattr("headrace.planner.machine.resident_bytes", lambda: 1)
    with mock_hub(tmp_path, monkeypatch) as hub:
        for folder in local.iterdir():
            hub.publish(f"test/{folder.name}", files_in(folder))
        yield hub


def only_headers_were_read(hub):
    return not hub.cache.exists() and all(count <= 128 * KIB for _, _, count in hub.sent)


@pytest.mark.parametrize("name", ["plain", "split:F32", "llama:F32"])
def test_the_plan_from_headers_is_the_plan_of_the_files(headrace, hub, local, name):
    folder, hub.drop_after = local / name.partition(":")[0], 50_000
    status, output, notes = headrace("plan", f"hf.co/test/{name}", *FIXED, "--json")
    plan = json.loads(output)
    weights = [path for path in folder.iterdir() if path.suffix in (".gguf", ".safetensors")]
    assert plan.pop("download_bytes") == sum(path.stat().st_size for path in weights)
    assert plan == json.loads(headrace("plan", folder, *FIXED, "--json")[1])
    assert status == 0 and "would download" in notes
    assert not hub.cache.exists() and hub.bytes_sent <= 130 * KIB * len(weights)


@pytest.mark.parametrize("command", [("run", "hi"), ("serve", "--port", 0), ("pull",), ("bench",)])
def test_a_model_that_cannot_run_is_not_downloaded(headrace, hub, local, command):
    name, *more = command
    status, _, notes = headrace(name, "test/gguf:F32", *more, "--ram", "2MiB")
    assert status == 1 and "does not fit --ram 2MiB" in notes
    unknown = (local / "gguf/m-F32.gguf").read_bytes().replace(b"qwen3moe", b"novelmoe")
    hub.publish("test/novel", {"m-F32.gguf": unknown})
    status, _, notes = headrace(name, "test/novel:F32", *more)
    assert status == 1 and "novelmoe" in notes and "headrace-" not in notes
    assert only_headers_were_read(hub)


def test_the_library_checks_first_too(hub):
    with pytest.raises(BudgetError):
        LLM("test/plain", ram="2MiB")
    assert only_headers_were_read(hub)


def test_a_model_that_passes_is_downloaded_and_runs(headrace, hub):
    address = "https://huggingface.co/test/gguf/blob/main/m-Q8_0.gguf"
    status, _, notes = headrace("run", address, "hi", "--max-tokens", 2, "--threads", 1)
    assert status == 0 and "Downloading test/gguf:m-Q8_0.gguf" in notes and "decode" in notes


def test_a_damaged_file_on_the_hub_is_called_by_its_name_there(headrace, hub, local):
    hub.publish("test/cut", {"m-F32.gguf": (local / "gguf/m-F32.gguf").read_bytes()[:900]})
    notes = headrace("plan", "test/cut:F32")[2]
    assert notes.startswith("headrace: test/cut/m-F32.gguf is truncated") and "Delete" not in notes


def test_a_repository_lists_its_quantisations_and_recommends_one(headrace, hub, local):
    hub.publish("test/gguf", files_in(local / "gguf") | {"m-Q2_K.gguf": b"GGUF"})
    status, output, _ = headrace("plan", "test/gguf", *FIXED)
    rows = output.split("\n\n")[1].splitlines()[1:]
    assert status == 0 and [row.split()[0] for row in rows] == ["Q2_K", *QUANTS]
    assert "truncated" in rows[0] and all("100%" in row for row in rows[1:])
    report = json.loads(headrace("plan", "test/gguf", *FIXED, "--json")[1])
    assert f"Take {report['recommended']}: " in output
    assert report["quantisations"][3]["bits_per_weight"] == 32
    assert only_headers_were_read(hub)


def test_a_listing_says_when_nothing_fits_the_memory_or_the_disk(headrace, hub, monkeypatch):
    status, output, notes = headrace("plan", "test/gguf", "--ram", "2MiB")
    assert status == 1 and "Take" not in output and "Of Q4_0: The model does not fit" in notes
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "Make room" in headrace("plan", "test/gguf")[2]


def test_a_vocabulary_is_fetched_once_for_all_quantisations(headrace, hub, tmp_path):
    def publish(*words):
        for quant, word in zip(QUANTS, words, strict=True):

            def edit(writer, quant=quant, word=word):
                writer.add_name(quant * len(quant))  # which moves what follows
                keys = writer.kv_data[0]
                del keys["tokenizer.ggml.merges"]
                writer.add_token_merges([f"a {n if n < 1000 else word}" for n in range(30_000)])

            TinyModel(tmp_path / "big", "qwen3moe", QuantType[quant]).write_gguf(
                f"m-{quant}.gguf", edit=edit
            )
        hub.publish("test/big", files_in(tmp_path / "big"))
        hub.forget_requests()
        rows = json.loads(headrace("plan", "test/big", *FIXED, "--json")[1])["quantisations"]
        assert [row["problem"] for row in rows] == [None] * 3
        return hub.bytes_sent

    shared, apart = publish(*["x" * 30] * 3), publish("x" * 30, "y" * 30, "z" * 31)
    assert shared < 0.5 * apart


def test_a_gpu_that_is_not_here_can_be_planned_for(headrace, local, monkeypatch):
    monkeypatch.setattr("headrace.planner.machine.find_gpu", lambda ordinal: None)
    status, output, _ = headrace("plan", local / "plain", "--vram", "8G", "--ram", "9T", "--json")
    plan = json.loads(output)
    assert status == 0 and plan["device"] == "cuda" and "another machine" in plan["notes"][0]
    assert (plan["vram"]["budget"], plan["ram"]["budget"]) == (8 * GIB, 9 * 1024 * GIB)


def test_plan_takes_the_command_line_of_serve(headrace, local):
    options = "--host", "127.0.0.1", "--port", 80, "--api-key", "k", "--max-sequences", 7
    assert json.loads(headrace("plan", local / "plain", *options, "--json")[1])["sequences"] == 7


def candidate(bits, gpu, ram):
    """With these percentages of its experts in each memory."""
    accounts = {
        name: None if held is None else {"slots": held, "slots_for_every_expert": 100}
        for name, held in {"vram": gpu, "ram": ram}.items()
    }
    device = {"device": "cpu", "cpu_layers": 9} if gpu is None else {"device": "cuda"}
    return Candidate(str(bits), bits, {"context": 32768, "cpu_layers": 0} | device | accounts)


@pytest.mark.parametrize(
    ("held", "bits"),
    [
        ([(100, 0)] * 5, 8.5),
        ([(100, 0), (100, 0), (100, 0), (70, 100), (30, 100)], 6.6),
        ([(100, 0), (60, 100), (40, 100), (30, 100), (10, 60)], 4.8),
        ([(None, 100), (None, 100), (None, 100), (None, 80), (None, 40)], 6.6),
        ([(None, 100), (None, 70), (None, 50), (None, 40), (None, 20)], 2.7),
        ([(20, 50), (10, 30), (8, 20), (6, 10), (3, 5)], 2.7),
    ],
)
def test_the_recommendation(held, bits):
    sizes = 2.7, 4.8, 6.6, 8.5, 16
    candidates = [candidate(size, *shares) for size, shares in zip(sizes, held, strict=True)]
    assert recommend(candidates)[0].bits_per_weight == bits


def test_quality_is_not_bought_with_context():
    small, large = candidate(4.8, None, 100), candidate(8.5, None, 100)
    assert recommend([small, replace(large, plan=large.plan | {"context": 4096})])[0] is small
