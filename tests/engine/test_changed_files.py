"""A model file that goes bad under a running engine."""

import os
import shutil
from queue import SimpleQueue

import pytest
from support.engines import ask
from support.tiny_models import CONTAINERS, TinyModel, load_model, quick_model, random_tokens

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.open_files import OpenFiles
from headrace.engine import load, loading
from headrace.engine.requests import Failed, Finished, Request, Token
from headrace.errors import InferenceError, ModelError
from headrace.planner import EngineArgs, make_plan, probe_machine
from headrace.planner.planning import RESIDENT_SLACK


@pytest.mark.parametrize("resident", [False, True], ids=["streamed", "mapped"])
def test_a_file_that_shrinks_fails_that_request_and_spoils_no_other(
    tmp_path, monkeypatch, resident
):
    path = quick_model(tmp_path, "qwen3moe")
    model, whole = load_model(path), path.read_bytes()
    # As if it shrank after each request was accepted.
    monkeypatch.setattr(OpenFiles, "find_change", lambda self: None)
    sizes = {"device": "cpu", "chunk": 16, "context": 64}
    machine = probe_machine(EngineArgs(**sizes))
    monkeypatch.setattr(loading, "probe_machine", lambda _: machine)
    least = make_plan(model, machine, EngineArgs(**sizes)).ram.least - RESIDENT_SLACK
    request = Request(random_tokens(20), max_tokens=4, keep_logits=True, reuse=False)

    with load(
        open_checkpoint(path), EngineArgs(ram=None if resident else least, **sizes)
    ) as engine:
        before = ask(engine, request)
        os.truncate(path, model.layers[-1].moes[0].experts.down[0].data.offset + 100)
        failure = ask(engine, request).ending
        path.write_bytes(whole)
        after = ask(engine, request)

    assert isinstance(failure, Failed)
    assert str(failure.error).startswith(f"{path} now has ")
    assert (before.stats.decode_counters.disk_reads == 0) == resident
    assert [t.logits.tobytes() for t in after.tokens] == [t.logits.tobytes() for t in before.tokens]


SMALL = EngineArgs(device="cpu", threads=1, context=64)
REQUEST = Request(random_tokens(20), max_tokens=4, reuse=False)


def two_seeds(folder, architecture="qwen3moe", container="gguf"):
    paths = (TinyModel(folder / str(n), architecture, seed=n).path(container) for n in range(2))
    return map(open_checkpoint, paths)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("architecture", ["qwen3moe", "llama"])
def test_a_file_overwritten_in_place_fails_by_name(tmp_path, architecture, container):
    ours, other = two_seeds(tmp_path, architecture, container)
    with load(ours, SMALL) as engine:
        assert len(ask(engine, REQUEST).ids) == 4
        shutil.copyfile(other.files[0], ours.files[0])
        with pytest.raises(InferenceError, match=f"{ours.files[0].name} was changed"):
            ask(engine, REQUEST)
        assert "was changed" in engine.status().problem


@pytest.mark.parametrize("tokens_before", [0, 3, 11])
def test_no_token_follows_an_overwrite_during_a_reply(tmp_path, tokens_before):
    ours, other = two_seeds(tmp_path)
    path, request = ours.files[0], Request(random_tokens(20), max_tokens=12, reuse=False)
    loaded, events, ids = path.stat(), SimpleQueue(), []

    def listen(event):  # on the engine's thread, so between two steps
        if isinstance(event, Finished | Failed):
            return events.put(event)
        ids.extend([event.id] if isinstance(event, Token) else [])
        if len(ids) == tokens_before:
            shutil.copyfile(other.files[0], path)

    with load(ours, SMALL) as engine:
        right = ask(engine, request).ids
        engine.submit(request, listen)
        assert f"{path.name} was changed" in str(events.get().error)
        assert ids == right[:tokens_before]
        os.utime(path, ns=(loaded.st_atime_ns, loaded.st_mtime_ns))
        with pytest.raises(InferenceError, match="was changed"):
            ask(engine, request)


@pytest.mark.parametrize("move", [os.rename, os.link])
def test_a_file_overwritten_under_another_name_fails_too(tmp_path, move):
    ours, other = two_seeds(tmp_path)
    with load(ours, SMALL) as engine:
        before = ask(engine, REQUEST).ids
        move(ours.files[0], moved := tmp_path / "moved.gguf")
        ours.files[0].unlink(missing_ok=True)
        assert ask(engine, REQUEST).ids == before
        shutil.copyfile(other.files[0], moved)
        assert "was changed" in engine.status().problem
        with pytest.raises(InferenceError, match=f"{ours.files[0].name} was changed"):
            ask(engine, REQUEST)


@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen4exp", "gemma4-e"])
def test_a_file_that_is_replaced_or_deleted_before_any_request_answers_the_same(
    tmp_path, architecture
):
    ours, other = two_seeds(tmp_path, architecture)
    with load(ours, SMALL) as first, load(ours, SMALL) as second, load(ours, SMALL) as third:
        right = first.logits(REQUEST.prompt).tobytes()
        other.files[0].replace(ours.files[0])
        assert second.logits(REQUEST.prompt).tobytes() == right
        ours.files[0].unlink()
        assert third.logits(REQUEST.prompt).tobytes() == right


def test_a_file_replaced_after_its_header_was_read_does_not_load(tmp_path):
    ours, other = two_seeds(tmp_path)
    other.files[0].replace(ours.files[0])
    with pytest.raises(ModelError, match="changed while it was loading"):
        load(ours, SMALL)
