"""A model file that goes bad under a running engine."""

import os

import pytest
from support.engines import ask
from support.tiny_models import load_model, quick_model, random_tokens

from headrace.checkpoint import open_checkpoint
from headrace.engine import load, loading
from headrace.engine.requests import Failed, Request
from headrace.planner import EngineArgs, make_plan, probe_machine
from headrace.planner.planning import RESIDENT_SLACK


@pytest.mark.parametrize("resident", [False, True], ids=["streamed", "mapped"])
def test_a_file_that_shrinks_fails_that_request_and_spoils_no_other(
    tmp_path, monkeypatch, resident
):
    path = quick_model(tmp_path, "qwen3moe")
    model, whole = load_model(path), path.read_bytes()
    sizes = {"device": "cpu", "chunk": 16, "context": 64}
    machine = probe_machine(EngineArgs(**sizes))
    monkeypatch.setattr(loading, "probe_machine", lambda _: machine)
    least = make_plan(model, machine, EngineArgs(**sizes)).ram.least - RESIDENT_SLACK
    request = Request(random_tokens(20), max_tokens=4, keep_logits=True, reuse=False)

    with load(
        open_checkpoint(path), EngineArgs(ram=None if resident else least, **sizes)
    ) as engine:
        before = ask(engine, request)
        os.truncate(path, model.layers[-1].feed_forward.experts.down[0].data.offset + 100)
        failure = ask(engine, request).ending
        path.write_bytes(whole)
        after = ask(engine, request)

    assert isinstance(failure, Failed)
    assert str(failure.error).startswith(f"{path} now has ")
    assert (before.stats.decode_counters.disk_reads == 0) == resident
    assert [t.logits.tobytes() for t in after.tokens] == [t.logits.tobytes() for t in before.tokens]
