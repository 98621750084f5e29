"""Downloads, through the real client, from a hub that each test runs on the loopback address."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from support.adapters import random_adapter
from support.mock_hub import files_in, mock_hub, offline
from support.pooled import embedding_folder
from support.refusals import assert_refused
from support.tiny_models import TinyModel, load_model

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.hub import download, remote
from headrace.errors import ModelError
from headrace.models import build_model

PLAIN, GGUF = "test/plain", "test/tiny-GGUF"


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    tiny = TinyModel(tmp_path_factory.mktemp("repos"), "granitemoe")
    folder = tiny.write_safetensors("plain", shards=2)
    (folder / "pytorch_model.bin").write_bytes(b"never wanted")
    (folder / "generation_config.json").write_text("{}")
    (tiny.directory / "gguf" / "UD-Q4_K_XL").mkdir(parents=True)
    tiny.write_gguf("gguf/UD-Q4_K_XL/tiny-UD-Q4_K_XL.gguf", shards=3)
    for name in "tiny-Q4_K_M", "tiny-UD-Q4_K_M", "tiny.BF16", "tiny.f16", "mmproj-F16":
        tiny.write_gguf(f"gguf/{name}.gguf", edit=lambda writer, name=name: writer.add_name(name))
    return {PLAIN: files_in(folder), GGUF: files_in(tiny.directory / "gguf")}


@pytest.fixture
def hub(repos, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    with mock_hub(tmp_path, monkeypatch) as hub:
        for repo, files in repos.items():
            hub.publish(repo, files)
        yield hub


def test_downloads_what_is_needed_once(hub, repos):
    checkpoint = open_checkpoint(PLAIN)
    assert checkpoint.name == PLAIN
    wanted = repos[PLAIN].keys() - {"pytorch_model.bin"} | {"README.md"}
    assert set(os.listdir(checkpoint.folder)) == wanted
    hub.forget_requests()
    assert len(load_model(PLAIN).layers) == 2
    assert hub.requests == []


@pytest.mark.parametrize(
    ("quant", "first", "count"),
    [
        ("q4_k_m", "tiny-Q4_K_M.gguf", 1),
        ("UD-Q4_K_M", "tiny-UD-Q4_K_M.gguf", 1),
        ("F16", "tiny.f16.gguf", 1),
        ("tiny.BF16.gguf", "tiny.BF16.gguf", 1),
        ("UD-Q4_K_XL", "tiny-UD-Q4_K_XL-00001-of-00003.gguf", 3),
        ("Q4_K_XL", "tiny-UD-Q4_K_XL-00001-of-00003.gguf", 3),
    ],
)
def test_quant_selects_its_files(hub, quant, first, count):
    files = open_checkpoint(f"{GGUF}:{quant}").files
    assert (files[0].name, len(list(hub.cache.rglob("*.gguf")))) == (first, count)
    hub.forget_requests()
    assert open_checkpoint(f"{GGUF}:{quant}").files == files
    assert hub.requests == []


@pytest.mark.parametrize("fetch", [open_checkpoint, None], ids=["by headrace", "by the client"])
def test_a_near_match_in_the_cache_does_not_hide_the_exact_one(hub, fetch):
    fetch(f"{GGUF}:UD-Q4_K_M") if fetch else hf_hub_download(GGUF, "tiny-UD-Q4_K_M.gguf")
    with offline():
        assert open_checkpoint(f"{GGUF}:UD-Q4_K_M").files[0].name == "tiny-UD-Q4_K_M.gguf"
    assert open_checkpoint(f"{GGUF}:Q4_K_M").files[0].name == "tiny-Q4_K_M.gguf"


def test_wrong_names(hub):
    choices = "BF16, F16, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL."
    assert_refused(GGUF, f"{GGUF}:QUANT", choices)
    assert_refused(f"{GGUF}:Q2_K", "no Q2_K", choices)
    assert_refused(f"{PLAIN}:Q4_0", "Leave out :Q4_0")
    assert_refused(f"{PLAIN}@v9", "no such revision")
    assert_refused("test/absent", "neither a path here nor a model on the hub")
    assert_refused("test/gated", "hf auth login")


def test_half_an_adapter_is_refused(hub, repos):
    hub.publish("test/lora", repos[PLAIN] | {"adapter_config.json": b"{}"})
    with pytest.raises(ModelError, match=r"no adapter_model\.safetensors"):
        open_checkpoint("test/lora", lambda headers: None)


def test_an_adapter_comes_from_the_hub_alone_or_beside_its_weights(hub, repos, tmp_path):
    adapter = files_in(random_adapter(TinyModel(tmp_path, "granitemoe")))
    hub.publish("test/lora", adapter)
    hub.publish("test/both", repos[PLAIN] | adapter)
    assert_refused("test/lora", "--lora test/lora")
    for model, lora in (PLAIN, "test/lora"), ("test/both", None):
        previewed = []
        updates = open_checkpoint(model, previewed.append, lora).adapter.updates
        assert updates.keys() == previewed[0].adapter.updates.keys()
        hub.forget_requests()
        assert open_checkpoint(model, lora=lora).adapter.updates == updates
        assert hub.requests == []


def test_an_embedding_model_s_settings_come_with_it(hub, tmp_path):
    tiny = TinyModel(tmp_path, "qwen3", tie_word_embeddings=False)
    hub.publish("test/embedding", files_in(embedding_folder(tiny, mode="mean_tokens")))
    pooling = build_model(open_checkpoint("test/embedding", build_model)).pooling
    assert pooling.mean and "query" in pooling.prompts


def test_no_connection(hub):
    hub.shutdown()
    hub.server_close()
    assert_refused(PLAIN, "Cannot download test/plain", "connection")
    with offline():
        assert_refused(PLAIN, "HF_HUB_OFFLINE")


def test_another_revision_never_runs_as_main(hub, repos):
    main = hub.refs[PLAIN]["main"]
    other = hub.publish(PLAIN, repos[PLAIN] | {"generation_config.json": b"{ }"}, "tuned")
    assert open_checkpoint(f"{PLAIN}@tuned").folder.name == other
    hf_hub_download(PLAIN, "config.json")
    with offline():
        assert_refused(PLAIN, "HF_HUB_OFFLINE")
        assert open_checkpoint(f"{PLAIN}@{other}").folder.name == other
    assert open_checkpoint(PLAIN).folder.name == main


@pytest.mark.parametrize("absent", ["generation_config.json", "tokenizer_config.json"])
def test_a_partial_snapshot_is_completed_at_its_own_commit(hub, repos, absent):
    for name in repos[PLAIN].keys() - {absent}:
        hf_hub_download(PLAIN, name)
    with offline():
        assert_refused(PLAIN, absent, "HF_HUB_OFFLINE")
    hub.publish(PLAIN, {name: data + b" " for name, data in repos[PLAIN].items()})
    hub.forget_requests()
    assert (open_checkpoint(PLAIN).folder / absent).read_bytes() == repos[PLAIN][absent]
    assert hub.sent == []


def test_the_cache_is_shared_with_the_hubs_client(hub):
    folder = snapshot_download(PLAIN)
    with offline():
        assert str(open_checkpoint(PLAIN).folder) == folder
    path = open_checkpoint(f"{GGUF}:F16").files[0]
    assert hf_hub_download(GGUF, path.name, local_files_only=True) == str(path)


def test_a_new_commit_keeps_the_other_quantisations_usable_offline(hub, repos):
    open_checkpoint(f"{GGUF}:F16")
    newer = hub.publish(GGUF, repos[GGUF] | {"README.md": b"# Reworded"})
    open_checkpoint(f"{GGUF}:BF16")
    with offline():
        assert open_checkpoint(f"{GGUF}:F16").files[0].parent.name == newer


@pytest.mark.parametrize("model", [PLAIN, f"{GGUF}:UD-Q4_K_XL"])
def test_damaged_cache_file_is_named_and_the_remedy_works(hub, model):
    shard = open_checkpoint(model).files[-1]
    os.truncate(shard, 5000)
    assert_refused(model, shard, "truncated", f"Delete {shard.resolve()} ")
    shard.resolve().unlink()
    assert len(load_model(model).layers) == 2


def test_too_little_room_is_found_before_the_weights(hub, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert_refused(PLAIN, hub.cache, "free", "HF_HOME")
    assert hub.sent == []


@pytest.mark.parametrize(
    ("code", "phrase"),
    [
        (errno.ENOSPC, "is full"),
        (errno.EROFS, "cannot be written"),
        (errno.EACCES, "cannot be written"),
    ],
)
def test_cache_that_cannot_be_written(hub, monkeypatch, code, phrase):
    def fail(descriptor):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", fail)
        assert_refused(PLAIN, hub.cache, phrase, "HF_HOME")
    assert len(load_model(PLAIN).layers) == 2


def test_a_file_system_without_links_holds_each_file_once(hub, repos, monkeypatch):
    monkeypatch.setattr(download, "are_symlinks_supported", lambda folder: False)
    path = open_checkpoint(f"{GGUF}:F16").files[0]
    assert not path.is_symlink() and path.read_bytes() == repos[GGUF][path.name]
    assert sum(one.stat().st_size for one in hub.cache.glob("*/blobs/*")) < 1000


def test_dropped_connections_cost_no_byte_twice(hub, repos):
    hub.drop_after = 300_000
    path = open_checkpoint(f"{GGUF}:F16").files[0]
    assert path.read_bytes() == repos[GGUF][path.name]
    assert len(hub.sent) > 5 and hub.bytes_sent == path.stat().st_size


def test_a_mirror_that_ignores_ranges_still_gives_the_right_bytes(hub):
    hub.honours_ranges = False
    repository, content = remote.list_repository(GGUF, "main"), hub.commits[hub.refs[GGUF]["main"]]
    name = "tiny.f16.gguf"
    assert repository.read(name, 100_001, 700_003) == content[0][name][100_001:700_003]


def test_bytes_that_do_not_match_the_hash_are_not_kept(hub, repos):
    files, name = hub.commits[hub.refs[GGUF]["main"]][0], "tiny.f16.gguf"
    files[name] = files[name][:-4] + b"oops"
    assert_refused(f"{GGUF}:F16", name, "hash")
    files[name] = repos[GGUF][name]
    assert open_checkpoint(f"{GGUF}:F16").files[0].read_bytes() == files[name]


def test_a_file_shorter_than_its_listing_is_an_error_and_no_endless_loop(hub):
    files, name = hub.commits[hub.refs[GGUF]["main"]][0], "tiny.f16.gguf"
    files[name] = files[name][:5000]
    assert_refused(f"{GGUF}:F16", "Cannot download", "listed size")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_the_next_run_asks_only_for_the_rest(hub, repos, ending):
    content, hub.stall_at = repos[GGUF]["tiny.f16.gguf"], 1_500_000
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"from headrace.checkpoint import open_checkpoint; open_checkpoint('{GGUF}:F16')"
    )
    child = subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.DEVNULL)
    try:
        assert hub.stalled.wait(120)
        (unfinished,) = hub.cache.rglob("*.incomplete")
        deadline = time.monotonic() + 120
        while unfinished.stat().st_size < 1_400_000 and time.monotonic() < deadline:
            time.sleep(0.01)
        child.send_signal(ending)
        assert child.wait(120) == -ending
    finally:
        child.kill()
    assert not list(hub.cache.rglob("*.gguf"))
    hub.stall_at = None
    hub.forget_requests()
    assert open_checkpoint(f"{GGUF}:F16").files[0].read_bytes() == content
    assert hub.bytes_sent <= len(content) - 1_400_000
    assert not list(hub.cache.rglob("*.incomplete"))
