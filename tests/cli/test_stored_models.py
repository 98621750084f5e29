"""`pull`, `list` and `rm`, and running what Ollama and LM Studio have stored."""

import hashlib
import json
from pathlib import Path

import pytest
from support.mock_hub import files_in, mock_hub, offline
from support.tiny_models import TinyModel

from headrace.checkpoint import open_checkpoint, other_tools
from headrace.checkpoint.hub import remote
from headrace.text.loading import load_text


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("stored"), "llama")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(other_tools, "OLLAMA_SERVICE_FOLDER", tmp_path / "service")
    return tmp_path


@pytest.fixture
def ggufs(tiny):
    return {f"m-{quant}.gguf": tiny.gguf.read_bytes() + quant.encode() for quant in ("Q4_0", "F16")}


@pytest.fixture(autouse=True)
def hub(tiny, ggufs, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", ())
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.publish("test/plain", files_in(tiny.safetensors))
        hub.publish("test/gguf", ggufs)
        yield hub


@pytest.fixture
def listed(headrace):
    def names():
        models = json.loads(headrace("list", "--json")[1])["models"]
        return [model["name"] + ("" if model["complete"] else "?") for model in models]

    return names


def stored_bytes(hub):
    return sum(path.stat().st_size for path in hub.cache.glob("*/blobs/*"))


def test_pull_list_and_rm(headrace, hub, ggufs, listed):
    assert "No model is stored" in headrace("list")[2]
    names = ["test/gguf:F16", "test/gguf:Q4_0", "test/plain"]
    paths = [Path(headrace("pull", name)[1].strip()) for name in names]
    assert paths[0].read_bytes() == ggufs["m-F16.gguf"] and listed() == names
    assert [line.split()[0] for line in headrace("list")[1].splitlines()] == ["MODEL", *names]

    before = stored_bytes(hub)
    assert headrace("rm", "test/gguf:f16")[0] == 0 and listed() == names[1:]
    assert before - stored_bytes(hub) == len(ggufs["m-F16.gguf"])
    with offline():
        assert open_checkpoint("test/gguf:Q4_0").files == (paths[1],)
    assert headrace("rm", *names[1:])[0] == 0 and not list(hub.cache.glob("models--*"))


def test_rm_deletes_nothing_that_was_not_named(headrace, listed, tiny):
    headrace("pull", "test/gguf:F16")
    headrace("pull", "test/gguf:Q4_0")
    for name in "test/gguf", "test/gguf:Q4", "test/gguf@dev:F16", "test/other", tiny.gguf:
        assert headrace("rm", name)[0] == 1
    assert len(listed()) == 2 and tiny.gguf.exists()
    assert headrace("rm", "test/gguf", "--all")[0] == 0 and listed() == []


def test_rm_spares_other_branches_and_forks_with_the_same_weights(headrace, hub, ggufs, listed):
    hub.refs["test/fork"] = hub.refs["test/gguf"].copy()
    hub.publish("test/gguf", ggufs, "dev")
    for name in "test/fork:F16", "test/gguf:F16", "test/gguf@dev:F16":
        headrace("pull", name)
    headrace("rm", "test/gguf:F16")
    assert listed() == ["test/fork:F16", "test/gguf@dev:F16"]
    headrace("rm", "test/gguf", "--all")
    assert listed() == ["test/fork:F16"]


def test_only_pull_updates_and_a_failed_update_keeps_the_model(headrace, hub, ggufs, listed):
    old = Path(headrace("pull", "test/gguf:F16")[1].strip())
    commit = hub.publish("test/gguf", {"m-F16.gguf": ggufs["m-F16.gguf"] + b"newer"})
    hub.drop_after = 500_000
    assert headrace("pull", "test/gguf:F16")[0] == 1
    assert open_checkpoint("test/gguf:F16").files == (old,)
    assert listed() == ["test/gguf:F16", f"test/gguf@{commit}:F16?"]
    hub.drop_after = None
    assert "more of" in headrace("pull", "test/gguf:F16")[2]
    assert open_checkpoint("test/gguf:F16").files[0].read_bytes().endswith(b"newer")
    assert listed() == ["test/gguf:F16", f"test/gguf@{old.parent.name}:F16"]


def test_weights_that_an_update_kept_are_listed_once_and_freed(headrace, hub, ggufs, listed):
    headrace("pull", "test/gguf:F16")
    hub.publish("test/gguf", ggufs | {"README.md": b"# Reworded"})
    assert "Downloading" not in headrace("pull", "test/gguf:F16")[2]
    assert listed() == ["test/gguf:F16"]
    headrace("rm", "test/gguf:F16")
    assert stored_bytes(hub) == 0


def test_an_unfinished_download_is_listed_and_removed(headrace, hub, listed):
    headrace("pull", "test/gguf:F16")
    before, hub.drop_after = stored_bytes(hub), 500_000
    headrace("pull", "test/gguf:Q4_0")
    assert listed() == ["test/gguf:F16", "test/gguf:Q4_0?"]
    assert headrace("rm", "test/gguf:Q4_0")[0] == 0 and stored_bytes(hub) == before


def test_pull_may_skip_the_check(headrace, listed):
    assert "--no-check" in headrace("pull", "test/plain", "--ram", "2MiB")[2]
    assert headrace("pull", "test/plain", "--ram", "2MiB", "--no-check")[0] == 0
    assert listed() == ["test/plain"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def store_as_ollama(folder, place, weights, kinds=("model",), **others):
    digests = dict.fromkeys(kinds, digest := hashlib.sha256(weights).hexdigest())
    for kind, content in others.items():
        digests[kind] = hashlib.sha256(kind.encode()).hexdigest()
        write(folder / f"blobs/sha256-{digests[kind]}", content)
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{each}"}
        for kind, each in digests.items()
    ]
    write(folder / "manifests" / place, {"schemaVersion": 2, "layers": layers})
    return write(folder / f"blobs/sha256-{digest}", weights)


def test_ollamas_models_are_listed_and_run_in_place(headrace, home, tiny, listed):
    folder, weights = home / ".ollama/models", tiny.gguf.read_bytes()
    blob = store_as_ollama(folder, "registry.ollama.ai/library/tiny/latest", weights)
    store_as_ollama(folder, "hf.co/ana/m-GGUF/Q8_0", weights)
    store_as_ollama(home / "service", "registry.ollama.ai/ana/tiny/1b", weights)
    store_as_ollama(folder, "registry.ollama.ai/library/tiny/cloud", weights, kinds=())
    write(folder / "manifests/registry.ollama.ai/library/tiny/damaged", b"{")
    assert listed() == ["ollama:hf.co/ana/m-GGUF:Q8_0", "ollama:tiny:latest", "ollama:ana/tiny:1b"]
    for name in "ollama:hf.co/ana/m-GGUF:Q8_0", "ollama:tiny", "tiny:latest":
        assert open_checkpoint(name).files == (blob,)
    assert headrace("run", "ollama:ana/tiny:1b", "hi", "--max-tokens", 2, "--threads", 1)[0] == 0
    assert "headrace list" in headrace("plan", "ollama:tiny:70b")[2]
    assert headrace("rm", "ollama:tiny:latest")[0] == 1 and blob.exists()


def test_an_ollama_model_keeps_what_its_modelfile_says(home, tiny):
    store_as_ollama(
        home / ".ollama/models",
        "registry.ollama.ai/library/pirate/latest",
        tiny.gguf.read_bytes(),
        system=b"Talk like a {{ pirate }}.<|im_end|>",
        messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Arr"}],
        params={"temperature": 0.2, "repeat_penalty": 1.3, "stop": ["Avast"], "num_predict": 9},
    )
    plain, pirate = (load_text(open_checkpoint(name)) for name in (tiny.gguf, "ollama:pirate"))
    saved = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Arr"}]
    usual = {"role": "system", "content": "Talk like a {{ pirate }}.<|im_end|>"}
    own, question = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
    for sent, meant in ([question], usual), ([own, question], own):
        assert pirate.chat.prompt(sent) == plain.chat.prompt([meant, *saved, question])
    assert pirate.generation.sampling == {"temperature": 0.2, "repetition_penalty": 1.3}
    assert (pirate.generation.stop, pirate.generation.max_tokens) == (("Avast",), 9)


@pytest.mark.parametrize(
    ("template", "given", "told"),
    [
        (b"### {{ .Prompt }}", False, True),
        (b"### {{ .Prompt }}", True, False),
        (b"{{ .Prompt }}\n", False, False),
    ],
)
def test_a_modelfiles_template_is_not_passed_over_in_silence(
    home, tiny, caplog, template, given, told
):
    place = "registry.ollama.ai/library/tuned/latest"
    store_as_ollama(home / ".ollama/models", place, tiny.gguf.read_bytes(), template=template)
    jinja = write(home / "own.jinja", b"### {{ messages[0].content }}") if given else None
    assert load_text(open_checkpoint("ollama:tuned"), jinja).has_chat
    assert ("Go's syntax" in caplog.text and "--chat-template" in caplog.text) == told


def test_an_ollama_model_does_not_run_without_its_adapter(headrace, home, tiny, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "disk"))
    place = "registry.ollama.ai/library/tuned/latest"
    store_as_ollama(home / "disk", place, tiny.gguf.read_bytes(), ("model", "adapter"))
    assert "is not a LoRA adapter" in headrace("plan", "ollama:tuned")[2]


@pytest.mark.parametrize("place", [".lmstudio/models", ".cache/lm-studio/models", "other disk"])
def test_lm_studios_models_are_listed_and_open_in_place(home, tiny, listed, place):
    if place == "other disk":
        write(home / ".lmstudio-home-pointer", f"{home}/moved\r\n".encode())
        write(home / "moved/settings.json", {"downloadsFolder": str(home / place)})
    path = write(home / place / "ana/m-GGUF/m-Q8_0.gguf", tiny.gguf.read_bytes())
    write(path.with_name("mmproj-F16.gguf"), b"GGUF")
    write(path.with_name("m-F16-00001-of-00002.gguf"), b"GGUF")
    assert listed() == ["lmstudio:ana/m-GGUF/m-Q8_0"]
    assert open_checkpoint(listed()[0]).files == (path,)
