"""Shutdown, crowds of connections, clients that go away, and the log."""

import json
import logging
import os
import re
import resource
import threading
from contextlib import ExitStack

import pytest
from support.serving import PATIENCE, events, scripted_server, wait_for

from headrace.server import exchange
from headrace.server.http import listening
from headrace.server.log import QueuedHandler

ASK = [{"role": "user", "content": "Go"}]
ENDLESS = {"messages": ASK, "input": ASK, "ignore_eos": True}


def test_a_reply_that_outlasts_the_drain_gets_its_protocols_error(caplog):
    routes, answers = ["/v1/chat/completions", "/v1/messages", "/v1/responses"], {}
    routes += ["/completion", "/api/chat"]
    cases = [(route, stream) for route in routes for stream in (False, True)]
    with (
        ExitStack() as after,
        scripted_server(delay=0.01, settings={"drain_seconds": 0.1}) as server,
    ):

        def ask(route, stream):
            body = ENDLESS | ({"prompt": "Go"} if route == "/completion" else {})
            answers[route, stream] = server.post(route, **body, stream=stream)

        for case in cases:
            (client := threading.Thread(target=ask, args=case)).start()
            after.callback(client.join)
        after.enter_context(server.connect("/v1/messages", b"{", length=99))
        wait_for(lambda: len(server.engine.requests) == len(cases))
        server.stop()
        wait_for(lambda: len(answers) == len(cases))
    for route in routes:
        whole = answers[route, False]
        assert whole.status_code == 503 and "shutting down" in str(whole.json()["error"])
        streamed = answers[route, True]
        last = (
            json.loads(streamed.text.splitlines()[-1]) if "api" in route else events(streamed)[-1]
        )
        assert "shutting down" in json.dumps(last)
    assert answers["/v1/messages", False].json()["type"] == "error"
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_idle_connections_make_way_and_cost_one_line(monkeypatch, caplog):
    monkeypatch.setattr(listening, "_IDLE_SECONDS_IN_A_CROWD", 0.1)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as held:
        # The server reads its limit as it starts. Our own ends of the connections need the rest.
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
        try:
            server = held.enter_context(scripted_server())
            assert server.http.get("/health").status_code == 200
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for _ in range(100):
            held.enter_context(server.connect())
        wait_for(lambda: caplog.records)
        with server.connect("/tokenize", b'{"prompt": "a"}') as late:
            assert late.recv(12) == b"HTTP/1.1 200"
        assert len(server.listener.server_state.connections) <= 40
    assert [record.getMessage().count("connections") for record in caplog.records] == [1]


def test_a_body_that_stops_is_given_up():
    with (
        scripted_server(settings={"upload_seconds": 0.05}) as server,
        server.connect("/tokenize", b"{", length=99) as stalled,
    ):
        assert stalled.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize("chunked", [False, True])
def test_an_offer_of_http_2_is_passed_over_in_silence(server, caplog, chunked):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    body = b'{"prompt": "a"}'
    response = server.http.post(
        "/tokenize", content=iter([body]) if chunked else body, headers=offer
    )
    assert (response.status_code, response.json()["count"]) == (200, 1)
    assert not caplog.records


def test_nothing_is_prepared_for_a_client_that_has_gone():
    with scripted_server() as server:
        gate, prepared, choices = threading.Event(), [], server.service.processor.choices

        def slowly(job, *limits):
            prepared.append(job)
            gate.wait(PATIENCE)
            return choices(job)

        server.service.processor.choices = slowly
        for _ in range(20):
            server.connect("/v1/completions", b'{"prompt": "a"}').close()
        key = "headrace_http_responses_total", "/v1/completions", "499"
        wait_for(lambda: server.metrics().get(key) == 20)
        gate.set()
        assert server.chat().status_code == 200
        assert len(prepared) <= 3 and len(server.engine.requests) == 1


def test_each_request_gets_one_line_without_its_text(caplog, monkeypatch):
    monkeypatch.setattr(exchange, "_PROGRESS_SECONDS", 0.02)
    caplog.set_level(logging.INFO, "headrace")
    with scripted_server(delay=0.01, chunk=8) as server:
        server.chat("PRIVATE " * 9, max_tokens=3)
        server.chat(tool_choice={"function": {"name": "PRIVATE"}})
    *progress, answered, refused = [r.getMessage() for r in caplog.records if "headrace" in r.name]
    figures = r"\d+ prompt tokens \(0 cached\) at [\d.]+/s, 3 generated at [\d.]+/s, [\d.]+ s"
    assert re.fullmatch(f"/v1/chat/completions test-model: {figures}; length", answered)
    assert "400" in refused and "PRIVATE" not in caplog.text
    assert progress and all(line.startswith("reading") for line in progress)


def test_a_log_that_nobody_reads_holds_nothing_up_and_counts_what_it_drops():
    unread, pipe = os.pipe()
    handler, record = QueuedHandler(pipe), logging.makeLogRecord({"msg": "x" * 999})
    (
        writer := threading.Thread(target=lambda: [handler.handle(record) for _ in range(3000)])
    ).start()
    writer.join(PATIENCE)
    assert not writer.is_alive()
    lines = []
    with open(unread) as log:
        (reader := threading.Thread(target=lambda: lines.extend(log))).start()
        wait_for(lambda: len(lines) > 500)
        handler.handle(record)
        wait_for(lambda: len(lines) > 1024 and "dropped" in lines[-2])
        handler.finish()
        os.close(pipe)
        reader.join()
    dropped = [int(line.split()[0]) for line in lines if "dropped" in line]
    assert len(lines) - len(dropped) + sum(dropped) == 3001
