"""Whatever an index, a manifest or a trace holds, it is read or it gets one line."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.tiny_models import quick_model

from headrace.checkpoint import open_checkpoint, other_tools
from headrace.checkpoint.gguf_header import holds_header
from headrace.checkpoint.safetensors_files import INDEX, read_index
from headrace.checkpoint.textfiles import decode_text
from headrace.errors import ModelError, RequestError
from headrace.experts.simulation import simulate
from headrace.experts.trace import read_trace

TRACE = Path(__file__).parents[1] / "released/samples/routing.trace"
DIGEST = "0" * 64

fuzz = settings(
    max_examples=int(os.environ.get("HEADRACE_FUZZ_EXAMPLES", 100)),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
ODD = st.sampled_from(
    [None, True, 0, -1, 2**31, 2**63, 10**400, 1.5, 1e308, float("nan"), [], [[]], {}, [0]]
) | st.sampled_from(["", "a", "\0", "\ud800", "/x", "../x", "~nobody-here", "sha256:../../x"])


def spoilt(data, document):
    """A copy with one value, at any depth, replaced."""
    parent = root = [json.loads(json.dumps(document))]
    key = 0
    while type(parent[key]) in (dict, list) and parent[key] and data.draw(st.integers(0, 7)):
        parent = parent[key]
        keys = list(parent) if type(parent) is dict else range(len(parent))
        key = data.draw(st.sampled_from(keys))
    parent[key] = data.draw(ODD)
    return root[0]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # overwriting would make ext4 wait for the disk
    path.write_text(text)
    return path


@fuzz
@given(data=st.data())
def test_an_index_names_only_files_in_its_folder(tmp_path, data):
    index = {"metadata": {"total_size": 1}, "weight_map": {"a": "1.safetensors", "b": "2"}}
    write(tmp_path / INDEX, json.dumps(spoilt(data, index)))
    try:
        homes = read_index(tmp_path, has_single_file=False)
    except ModelError as error:
        assert str(error).isprintable()
    else:
        assert all((tmp_path / file).resolve().is_relative_to(tmp_path) for file in homes.values())


@fuzz
@given(data=st.data())
def test_other_tools_settings_list_only_their_own_blobs(tmp_path, monkeypatch, data):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    blob = write(tmp_path / f"blobs/sha256-{DIGEST}", "weights")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{DIGEST}"}
    write(tmp_path / "manifests/h/n/m/sound", json.dumps({"layers": [layer]}))
    write(tmp_path / "manifests/h/n/m/odd", json.dumps(spoilt(data, {"layers": [layer]})))
    chosen = spoilt(data, {"downloadsFolder": "x"})
    write(tmp_path / ".lmstudio/settings.json", json.dumps(chosen))
    assert {model.path for model in other_tools.stored_models()} == {blob}


@fuzz
@given(data=st.data())
def test_a_trace_is_simulated_or_refused(tmp_path, data):
    lines = [json.loads(line) for line in TRACE.read_text().splitlines()]
    at = data.draw(st.sampled_from([0, 0, 1, 9, -1]))
    lines[at] = spoilt(data, lines[at])
    try:
        result = simulate(read_trace(write(tmp_path / "t", "\n".join(map(json.dumps, lines)))), 1e9)
    except RequestError as error:
        assert str(error).isprintable()
    else:
        assert all(0 <= one.hit_rate <= 1 for p in result.points for one in p.outcomes.values())


@fuzz
@given(
    st.text(
        st.characters(codec="utf-8", exclude_characters="\0\r\ufeff", exclude_categories=["Cn"])
    )
)
def test_any_marked_or_utf8_text_reads_back(text):
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        assert decode_text(text.encode(encoding), "text") == text


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = quick_model(tmp_path_factory.mktemp("gguf"), "llama")
    return path.read_bytes(), min(t.data.offset for t in open_checkpoint(path).tensors.values())


@fuzz
@given(share=st.floats(0, 1))
def test_a_header_is_known_to_be_cut_wherever_it_is(tmp_path, gguf, share):
    (content, weights_at), path = gguf, tmp_path / "start"
    for length, whole in (int(share * (weights_at - 32)), False), (weights_at, True):
        path.unlink(missing_ok=True)
        path.write_bytes(content[:length])
        assert holds_header(path) == whole
