"""The memory set aside for requests holds, whatever clients send."""

import json
import re
import threading
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.serving import PATIENCE, peak_bytes, scripted_server, serve_command, wait_for
from support.tiny_models import quick_model

from headrace.checkpoint import open_checkpoint
from headrace.models import build_model
from headrace.planner import DoesNotFit, EngineArgs, probe_machine
from headrace.server.allowance import Workroom
from headrace.server.budget import plan_with_requests, with_request_ram
from headrace.server.http.bodies import weigh
from headrace.server.settings import Settings
from headrace.server.store import Store
from headrace.sizes import MIB, parse_size

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MANY = 3000
ASK = [{"role": "user", "content": "Go"}]
UNREAD = {"logprobs": 20, "n": 128, "max_tokens": 450, "ignore_eos": True, "stream": True}


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


BODIES = {
    "numbers": (COMPLETIONS, {"prompt": [0.5] * 10 * MANY}),
    "ids": (COMPLETIONS, {"prompt": list(range(10 * MANY))}),
    "prompts": (COMPLETIONS, {"prompt": ["<|im_end|>" * 4000] * 16 + ["x" * 5000]}),
    "lists": (COMPLETIONS, {"prompt": [[]] * MANY}),
    "biases": (COMPLETIONS, {"prompt": "", "logit_bias": dict.fromkeys(range(MANY), 0.5)}),
    "keys": (CHAT, {"structured_outputs": dict.fromkeys(range(MANY), 1)}),
    "bad messages": (CHAT, {"messages": [{}] * MANY}),
    "messages": (CHAT, {"messages": [{"role": "assistant"}] * MANY}),
    "tools": (CHAT, {"messages": ASK, "tools": [{"function": {"name": "f"}}] * 2000}),
    "items": ("/v1/responses", {"input": [{"type": "shell_call"}] * MANY}),
    "blocks": ("/v1/messages", said([{"type": "tool_result"}] * MANY)),
    "english": (CHAT, said("some words " * 50_000)),
    "chinese": (CHAT, said("水車小屋の川" * 50_000)),
    "one emoji": (CHAT, said("12,345,6.7\n" * 50_000 + "🙂")),
    "control tokens": (CHAT, said("<think>" * 20_000)),
    "counted": ("/tokenize", {"prompt": "<|im_end|>" * 10 * MANY}),
    "spelt": ("/detokenize", {"tokens": [300] * 10 * MANY}),
}


@pytest.fixture(scope="module")
def frugal():
    with scripted_server(settings={"request_ram": 16 * MIB}) as server:
        yield server


@pytest.mark.parametrize("name", BODIES)
def test_preparing_a_body_takes_no_more_than_was_set_aside(frugal, name):
    server, (route, body) = frugal, BODIES[name]
    room, measured = server.service.allowance.preparing, []

    @contextmanager
    def taken(nbytes):
        tracemalloc.start()
        try:
            yield
        finally:
            measured.append((tracemalloc.get_traced_memory()[1], nbytes))
            tracemalloc.stop()

    server.chat(tools=[{"function": {"name": "f"}}], max_tokens=1)  # imports and caches
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(room, "taken", taken)
        patch.setattr(room, "nbytes", 2**30)
        content = json.dumps(body, ensure_ascii=name == "chinese")
        assert server.http.post(route, content=content).status_code in (200, 400)
    ((peak, estimate),) = measured
    assert peak <= estimate, (peak, estimate)


@given(st.lists(st.text('a"\\u,[{<é水🙂\n')), st.booleans(), st.binary())
def test_a_bodys_strings_are_never_underweighed(strings, escaped, noise):
    body = bytearray(json.dumps(strings, ensure_ascii=escaped).encode())
    widest = [max(map(ord, one), default=0) for one in strings]
    widths = [1 if code < 256 else 2 if code < 65_536 else 4 for code in widest]
    assert weigh(body, 2**30).text >= sum(map(int.__mul__, widths, map(len, strings)))
    assert weigh(body[: len(body) // 2] + noise, 2**30).text >= 0


def test_too_much_is_refused_and_a_crowd_is_told_to_retry():
    with scripted_server(settings={"request_ram": 16 * MIB // 3}, sequences=1) as server:
        allowance = server.service.allowance
        for response in (
            server.chat("x" * 2 * MIB),
            server.chat(messages=[{}] * MANY),
            server.chat("x" * 3000, n=128),
            server.post(COMPLETIONS, prompt="x", **UNREAD | {"stream": False, "n": 16}),
        ):
            assert response.status_code == 413 and "--request-ram" in response.text
        assert "in all" in server.post(COMPLETIONS, prompt=["x" * 4000] * 5).text
        with server.connect(CHAT, b" " * 800_000, length=MIB):
            wait_for(lambda: allowance.requests.used > 800_000)
            busy = server.chat(user="x" * 300_000)
            assert (busy.status_code, busy.headers["Retry-After"]) == (429, "1")
            assert server.chat().status_code == 200
        wait_for(lambda: allowance.requests.used == allowance.replies.used == 0)
        assert server.chat(user="x" * 300_000).status_code == 200


def test_work_waits_for_room():
    room, order = Workroom(10), []

    def second():
        with room.taken(6):
            order.append("second")

    with room.taken(6):
        (waiting := threading.Thread(target=second)).start()
        waiting.join(0.05)
        order.append("first")
    waiting.join(PATIENCE)
    assert order == ["first", "second"]


def test_the_store_forgets_the_oldest():
    store = Store(3000)
    assert all(store.put("ann", name, "x" * 1000) for name in "abc")
    assert not store.put("ann", "d", "x" * 3000)
    assert [bool(store.get("ann", name)) for name in "abcd"] == [False, True, True, False]


def test_an_unread_stream_pauses_lets_others_by_and_loses_nothing():
    with scripted_server(sequences=1) as server:
        server.say("x" * 2500)
        body = {"messages": ASK, "top_logprobs": 20, "stream": True, "n": 2, "thinking": {}}
        with server.connect(CHAT, json.dumps(body).encode(), closing=True) as slow:
            wait_for(lambda: server.engine.backend.steps)
            # With one seat, this gets it only when the other is paused, or has ended.
            assert server.post(COMPLETIONS, prompt="y", max_tokens=1).status_code == 200
            assert len(server.engine.backend.steps) < 4500
            received = b"".join(iter(lambda: slow.recv(MIB), b""))
    assert received.count(b'"content":"x"') == 5000 and b"[DONE]" in received


def test_choices_share_one_scoring_of_their_prompt(server):
    server.say("!")
    body = {"prompt": ["abc" * 60, "de"], "echo": True, "logprobs": 2, "n": 3}
    choices = server.post(COMPLETIONS, **body).json()["choices"]
    assert [one.prompt_logprobs for one in server.engine.requests[-6:]] == [2, None, None] * 2
    for first, prompt in zip((0, 3), body["prompt"], strict=True):
        assert "".join(choices[first]["logprobs"]["tokens"]) == prompt + "!"
        assert all(one["logprobs"] == choices[first]["logprobs"] for one in choices[first:][:3])


def test_the_process_stays_inside_ram(tmp_path):
    model = quick_model(tmp_path, "llama", num_hidden_layers=1)
    options = ["--device", "cpu", "--threads", 1, "--context", 2048, "--ram", "200MiB"]
    with serve_command(tmp_path / "log", model, *options) as (process, server):
        idle = peak_bytes(process)
        scores = {"prompt": [7] * 1000, "echo": True, "logprobs": 20, "n": 24, "max_tokens": 1}
        with server.connect(COMPLETIONS, json.dumps({"prompt": "a", **UNREAD}).encode()):
            response = server.post(COMPLETIONS, **scores)
            assert response.status_code == 200 and len(response.content) > 12 * MIB
            for prompt in ([0.5] * 200_000, "12,345,6.7\n" * 85_000, "水車小屋の川" * 170_000):
                assert server.post(COMPLETIONS, prompt=prompt).status_code == 400
        peak = peak_bytes(process)
    print(f"{idle / MIB:.0f} MiB idle, {peak / MIB:.0f} MiB at the peak")
    assert peak <= min(200 * MIB, idle + 64 * MIB)


def test_the_default_shrinks_so_that_the_budget_advised_is_enough(tmp_path):
    model = build_model(open_checkpoint(quick_model(tmp_path, "llama", num_hidden_layers=1)))
    machine = replace(probe_machine(EngineArgs(device="cpu")), resident=0)

    def planned(ram, asked=None):
        engine_args = EngineArgs(device="cpu", ram=ram, context=512)
        settings = with_request_ram(Settings(), asked, engine_args)
        return plan_with_requests(model, machine, engine_args, settings)[1] // MIB

    with pytest.raises(DoesNotFit) as refusal:
        planned(MIB)
    least = parse_size(re.search(r"use --ram (\S+)", str(refusal.value))[1])
    assert [planned(least + more * MIB) for more in (0, 20, 50)] == [16, 32, 64]
    with pytest.raises(DoesNotFit):
        planned(least, asked=64 * MIB)


def test_a_grammar_gets_the_room_that_there_is(frugal, server):
    assert frugal.chat(json_schema={"type": "object"}, max_tokens=1).status_code == 200
    costly = {"regex": "((a{100}){100}){2}", "max_tokens": 1}
    assert "too large" in frugal.chat(**costly).text
    assert server.chat(**costly).status_code == 200
