"""Images through the engine, against transformers."""

import threading
from contextlib import closing
from dataclasses import replace

import pytest
from support.engines import Reply, ask, ask_all, reference_runner
from support.mock_hub import mock_hub
from support.tiny_models import load_model
from support.vision import MOST_TOKENS, SeeingModel, picture, prompt_with, reply_to

from headrace.backends import protocol
from headrace.backends.reference.backend import ReferenceBackend
from headrace.backends.reference.sparse import index
from headrace.checkpoint import open_checkpoint
from headrace.engine import Engine, load
from headrace.engine.requests import Request
from headrace.engine.speculative.mtp import MtpDrafter
from headrace.engine.speculative.speculator import Speculator
from headrace.planner import EngineArgs, make_plan, probe_machine
from headrace.vision.encoder import ImageEncoder
from headrace.vision.images import rotary_positions

PICTURES = picture(), picture(150, 70, seed=1)  # the second is scaled down
ARGS = EngineArgs("cpu", threads=1, context=256, chunk=16, sequences=2, image_tokens=MOST_TOKENS)
BOUND = 5e-3


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return SeeingModel(tmp_path_factory.mktemp("seeing"))


def reference_reply(path, drafts=False):
    runner = reference_runner(load_model(path), chunk=16, pass_tokens=32)
    speculator = Speculator("mtp", 2, MtpDrafter(runner)) if drafts else None
    with (
        closing(ImageEncoder(runner.model.tower, 2)) as runner.encoder,
        Engine(runner, speculator=speculator) as engine,
    ):
        return reply_to(engine, *PICTURES)


@pytest.mark.parametrize("container", ["gguf", "safetensors"])
def test_logits_match_transformers(seeing, container):
    path = getattr(seeing, container)
    assert seeing.error(reference_reply(path), *PICTURES) < 1e-3
    with load(open_checkpoint(path), replace(ARGS, speculate="mtp")) as engine:
        reply = reply_to(engine, *PICTURES)
    assert reply.stats.drafted_tokens and seeing.error(reply, *PICTURES) < BOUND


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    return SeeingModel(tmp_path_factory.mktemp("sparse"), "qwen4exp", indexer_budget=16)


@pytest.mark.parametrize("container", ["gguf", "safetensors"])
def test_flash_next_matches_transformers(sparse, container):
    """Chunks of 7 cut the indexer's blocks, and drafts finish some."""
    path = getattr(sparse, container)
    assert sparse.error(reference_reply(path), *PICTURES) < 1e-3
    with load(open_checkpoint(path), replace(ARGS, speculate="mtp", chunk=7)) as engine:
        reply = reply_to(engine, *PICTURES)
    assert reply.stats.drafted_tokens and sparse.error(reply, *PICTURES) < BOUND


def test_flash_next_is_downloaded_with_its_projector(sparse, tmp_path, monkeypatch):
    files = {"m-F32.gguf": sparse.gguf, "mmproj-F32.gguf": sparse.gguf.with_name("mmproj-F32.gguf")}
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.publish("own/m", {name: path.read_bytes() for name, path in files.items()})
        assert load_model("own/m:F32").tower


def test_an_indexer_that_took_images_for_text_would_show(sparse, monkeypatch):
    def as_text(op, normalise, store, span, projected):
        return index(op, normalise, store, replace(span, images=()), projected)

    monkeypatch.setattr("headrace.backends.reference.sparse.index", as_text)
    assert sparse.error(reference_reply(sparse.gguf), *PICTURES) > 3 * BOUND


BREAKS = {
    "plain": lambda images, *ends: rotary_positions((), *ends),
    "one axis": lambda *given: rotary_positions(*given)[:, [0, 0, 0]],
    "swapped": lambda *given: rotary_positions(*given)[:, [0, 2, 1]],
    "steps": lambda images, start, end: rotary_positions(images * (end - start > 1), start, end),
}


@pytest.mark.parametrize("fault", BREAKS)
def test_wrong_positions_would_show(seeing, monkeypatch, fault):
    monkeypatch.setattr(protocol, "rotary_positions", BREAKS[fault])
    assert seeing.error(reference_reply(seeing.gguf), *PICTURES) > 3 * BOUND


def test_the_mtp_block_is_told_of_the_images(seeing, monkeypatch):
    run, counts = ReferenceBackend.run, set()

    def watched(backend, trace, spans, inputs):
        counts.update((trace is backend.placement.stage.mtp_step, len(s.images)) for s in spans)
        return run(backend, trace, spans, inputs)

    monkeypatch.setattr(ReferenceBackend, "run", watched)
    reference_reply(seeing.gguf, drafts=True)
    assert counts == {(False, 2), (True, 2)}


def test_each_sequence_of_a_batch_has_its_own_positions(seeing):
    groups = PICTURES, PICTURES[1:]
    prompts = [prompt_with(*group) for group in groups]
    requests = [Request(ids, max_tokens=4, keep_logits=True, images=own) for ids, own in prompts]
    with load(open_checkpoint(seeing.gguf), ARGS) as engine:
        replies = ask_all(engine, requests, in_step=True)
    for reply, group in zip(replies, groups, strict=True):
        assert seeing.error(reply, *group) < BOUND


def test_the_caches_know_an_image_by_its_pixels(seeing, tmp_path, monkeypatch):
    checkpoint, args = open_checkpoint(seeing.gguf), replace(ARGS, prompt_cache=tmp_path)
    other, length = (picture(seed=2), PICTURES[1]), len(prompt_with(*PICTURES)[0])
    with load(checkpoint, args) as engine:
        reply_to(engine, *PICTURES)
        with monkeypatch.context() as patched:
            patched.delattr(ImageEncoder, "encode")
            again = reply_to(engine, *PICTURES)
        inside = reply_to(engine, picture(seed=3), snapshots=[15])
        resumed = reply_to(engine, picture(seed=3), PICTURES[1], snapshots=[15])
    with load(checkpoint, args) as engine:
        stored, changed = reply_to(engine, *PICTURES), reply_to(engine, *other)
    assert again.stats.cached_tokens == stored.stats.cached_tokens == length - 1
    assert changed.stats.cached_tokens <= 6 >= inside.stats.cached_tokens
    assert resumed.stats.cached_tokens >= 15
    assert seeing.error(resumed, picture(seed=3), PICTURES[1]) < BOUND
    assert max(seeing.error(reply, *PICTURES) for reply in (again, stored)) < BOUND
    assert seeing.error(changed, *other) < BOUND


def test_others_go_on_while_the_tower_runs_and_it_can_be_cancelled(seeing):
    (tokens, [placed]), waiting, release = prompt_with(picture()), Reply(), threading.Event()
    slow = replace(placed.image, pixels=lambda: release.wait(60) and placed.image.pixels())
    with load(open_checkpoint(seeing.gguf), ARGS) as engine:
        ticket = engine.submit(Request(tokens, images=[placed._replace(image=slow)]), waiting)
        assert len(ask(engine, Request([1, 2], max_tokens=3)).ids) == 3
        ticket.cancel()
        assert waiting.ending.reason == "cancelled" and not waiting.ids
        release.set()
        assert seeing.error(reply_to(engine, picture()), picture()) < BOUND


def test_images_take_nothing_from_text_unless_asked(seeing):
    model, machine = load_model(seeing.gguf), replace(probe_machine(ARGS), resident=0)

    def plan(tokens, ram=None):
        return make_plan(model, machine, replace(ARGS, image_tokens=tokens, ram=ram))

    blind, usual = plan(0), plan(None)
    assert (usual.image_tokens, usual.host) == (1024, blind.host)
    assert blind.ram.planned + 2**28 < usual.ram.planned <= usual.ram.budget
    tight = plan(None, blind.ram.least)
    assert not tight.image_tokens and "--image-tokens" in tight.notes[-1]
    assert plan(1024).ram.least - blind.ram.least == usual.ram.planned - blind.ram.planned
