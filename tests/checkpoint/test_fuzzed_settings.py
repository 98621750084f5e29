"""Any value, anywhere in a settings file, gives a usable model or one line of error."""

import json
import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.adapters import random_adapter
from support.pooled import embedding_folder, write_json
from support.tiny_models import ARCHITECTURES, TinyModel
from support.vision import SeeingModel

from headrace.checkpoint import open_checkpoint
from headrace.cli.serve_config import read_config
from headrace.errors import HeadraceError
from headrace.models import build_model
from headrace.planner import EngineArgs, make_plan, probe_machine
from headrace.server.launch import ModelArgs
from headrace.server.settings import Settings
from headrace.text.loading import load_text

EXAMPLES = int(os.environ.get("HEADRACE_FUZZ_EXAMPLES", 40))
fuzz = settings(max_examples=EXAMPLES, deadline=None, derandomize=True, database=None)
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 3, -1, 2**31, 2**64, 0.5, 1e308, "", "a", "(", "\0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("a0"), inner),
    max_leaves=3,
)
RANDOMS = st.randoms(use_true_random=True)
ENGINE_ARGS = EngineArgs(device="cpu", threads=1, context=128, speculate="auto")
GENERATION = {
    "do_sample": True,
    "temperature": 0.7,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 1,
    "max_new_tokens": 9,
    "min_new_tokens": 1,
    "eos_token_id": [1, 2],
    "suppress_tokens": [3],
    "bad_words_ids": [[4, 5]],
}


def with_one_value(document, value, random):
    """In place of some leaf or branch."""
    if not (document and isinstance(document, dict | list)) or random.random() < 0.1:
        return value
    changed = document.copy()
    key = random.choice(list(changed) if isinstance(changed, dict) else range(len(changed)))
    changed[key] = with_one_value(changed[key], value, random)
    return changed


@contextmanager
def one_line_at_worst():
    try:
        yield
    except HeadraceError as error:
        assert str(error).isprintable()


def assert_usable(model, lora=None):
    checkpoint = open_checkpoint(model, lora=lora)
    plan = make_plan(build_model(checkpoint), probe_machine(ENGINE_ARGS), ENGINE_ARGS)
    assert plan.capacity.context == 128
    assert all(token >= 0 for token in load_text(checkpoint).stop_ids)


def assert_usable_or_refused(path, value, random, model, lora=None):
    original = path.read_text()
    path.unlink()  # overwriting would make ext4 wait for the disk
    path.write_text(changed := json.dumps(with_one_value(json.loads(original), value, random)))
    print(path.name, changed)
    try:
        with one_line_at_worst():
            assert_usable(model, lora)
    finally:
        path.unlink()
        path.write_text(original)


@pytest.fixture(scope="module", params=[*ARCHITECTURES, "seeing"])
def family(request, tmp_path_factory):
    if request.param == "seeing":
        return SeeingModel(tmp_path_factory.mktemp("family")).safetensors
    assert_usable(folder := TinyModel(tmp_path_factory.mktemp("family"), request.param).safetensors)
    return folder


@fuzz
@given(VALUES, RANDOMS)
def test_every_familys_config(family, value, random):
    assert_usable_or_refused(family / "config.json", value, random, family)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    tiny = TinyModel(tmp_path_factory.mktemp("settings"), "qwen3", tie_word_embeddings=False)
    tiny.adapter, tiny.embedder = random_adapter(tiny), embedding_folder(tiny)
    write_json(tiny.safetensors / "generation_config.json", GENERATION)
    assert_usable(tiny.safetensors, str(tiny.adapter))
    assert_usable(tiny.embedder)
    return tiny


@fuzz
@given(VALUES, RANDOMS)
@pytest.mark.parametrize("kind", ["safetensors", "embedder", "adapter"])
def test_the_files_beside_the_weights(tiny, kind, value, random):
    folder = getattr(tiny, kind)
    paths = {*folder.rglob("*.json")} - {folder / "config.json", folder / "tokenizer.json"}
    model, lora = (tiny.safetensors, str(folder)) if kind == "adapter" else (folder, None)
    assert_usable_or_refused(random.choice(sorted(paths)), value, random, model, lora)


PAGE = (Path(__file__).parents[2] / "docs/several-models.md").read_text()
SERVED = re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]
KEYS = [*vars(EngineArgs()), *re.findall(r"^(\w+) =", SERVED, re.MULTILINE), "request_ram"]


@settings(fuzz, max_examples=5 * EXAMPLES)
@given(st.sampled_from(KEYS), VALUES)
def test_the_servers_config(tmp_path_factory, key, value):
    path = tmp_path_factory.mktemp("served") / "models.toml"
    entry = {"model": "a"} | {key: value}
    lines = (f"{name} = {json.dumps(one).replace(': ', ' = ')}" for name, one in entry.items())
    path.write_text("\n".join(["[[models]]", *lines]))
    with one_line_at_worst():
        assert len(read_config(path, ModelArgs("", EngineArgs(), Settings()), None)) == 1
