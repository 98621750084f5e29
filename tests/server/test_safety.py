"""Who is let in, what is too much, and the routes that generate nothing."""

import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.serving import scripted_server, wait_for

from headrace.server.settings import MAX_BODY_BYTES, MAX_JSON_DEPTH

ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
ROUTES += ["/v1/messages/count_tokens", "/tokenize", "/detokenize"]


def test_the_key_guards_everything_but_health_and_the_page():
    with scripted_server(settings={"api_keys": {"sésame"}}) as server:

        def status(path, **headers):
            sent = {name.replace("_", "-"): value.encode() for name, value in headers.items()}
            return server.http.get(path, headers=sent).status_code

        assert {status(path) for path in ("/v1/models", "/metrics", "/ui/state", *ROUTES)} == {401}
        assert {status(path) for path in ("/health", "/", "/ui/chat.js")} == {200}
        assert status("/v1/models", authorization="Bearer sésam") == 401
        assert status("/v1/models", authorization="Bearer sésame") == 200
        assert status("/v1/models", x_api_key="sésame") == 200
        assert server.post("/v1/messages").json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_host_and_origin_headers_are_refused(server, headers, status):
    response = server.http.post("/tokenize", json={"prompt": "a"}, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_hosts_and_origins_can_be_allowed():
    origin = "https://chat.example"
    allowed = {"allowed_hosts": {"box.example"}, "allowed_origins": {origin}, "api_keys": {"k"}}
    with scripted_server(settings=allowed) as server:
        assert server.http.get("/health", headers={"Host": "Box.example:80"}).status_code == 200
        preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = server.http.options("/v1/messages", headers=preflight)
        assert response.headers["access-control-allow-origin"] == origin
        assert server.http.get("/health", headers={"Origin": origin + ".x"}).status_code == 403


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": ',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "temperature": NaN}',
        b"[" * 100_000,
        b'{"prompt": "a", "x": ' + b"[" * MAX_JSON_DEPTH + b"]" * MAX_JSON_DEPTH + b"}",
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_malformed_body_is_a_400_on_every_route(server, body):
    assert {server.http.post(route, content=body).status_code for route in ROUTES} == {400}


def test_a_body_is_limited_whether_or_not_it_declares_its_length(server):
    pieces = [b" " * 2**20] * (MAX_BODY_BYTES // 2**20 + 1)
    for content in (b"".join(pieces), iter(pieces)):
        assert server.http.post("/v1/completions", content=content).status_code == 413


def test_a_huge_prompt_is_refused_without_being_tokenized(server):
    error = server.chat("word " * 500_000).json()["error"]
    assert error["code"] == "context_length_exceeded" and "over" in error["message"]


def test_a_full_queue_answers_429_and_drains():
    with scripted_server(sequences=1) as server:
        server.engine.max_waiting = 1
        gate = threading.Event()
        server.engine.backend.before = lambda kind: gate.wait()
        clients = [threading.Thread(target=server.chat) for _ in range(2)]
        for client in clients:
            client.start()
        wait_for(lambda: server.engine.status().waiting + server.engine.status().running == 2)
        response = server.chat(stream=True)
        gate.set()
        for client in clients:
            client.join()
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert server.chat().status_code == 200


def test_tokenize_and_detokenize_agree_with_the_prompt(server):
    messages = [{"role": "user", "content": "naïve"}]
    server.chat(messages=messages)
    tokens = server.post("/tokenize", messages=messages).json()["tokens"]
    assert tokens == list(server.engine.requests[-1].prompt)
    assert server.post("/detokenize", tokens=tokens).json()["prompt"] == server.prompt
    assert server.post("/tokenize", content=server.prompt).json()["tokens"] == tokens
    assert server.post("/detokenize", tokens=[-1]).status_code == 400
    for name, value in {"with_pieces": True, "parse_special": False}.items():
        assert (
            server.post("/tokenize", content="a", **{name: value}).json()["error"]["param"] == name
        )


def test_metrics_count_what_happened():
    with scripted_server() as server:
        usage = server.chat().json()["usage"]
        server.chat(n=0)
        samples = server.metrics()
    assert samples["headrace_generated_tokens_total",] == usage["completion_tokens"]
    assert samples["headrace_http_responses_total", "/v1/chat/completions", "400"] == 1
    assert samples["headrace_first_token_seconds_count",] == 1


CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x"]}, "b": {"type": "string", "maxLength": 2}},
}
BLOCKS = [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "x"}]}]
SHARED = {"max_tokens": 3, "temperature": 1, "seed": 1, "stop": ["x"], "logit_bias": {"1": 1}}
VALID = {
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [CALL]}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "chat_template_kwargs": {"a": 1},
    },
    "/v1/completions": {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "regex": "a+"},
    "/v1/responses": {
        "input": [{"role": "user", "content": "a"}, {"type": "function_call", "arguments": "{}"}],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/v1/messages": {
        "messages": [{"role": "user", "content": BLOCKS}],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
}
ODD = [
    None,
    True,
    -1,
    0,
    10**30,
    1e308,
    "",
    "\ud83d",
    '"\\/\n',
    [],
    [None],
    [[1]],
    {},
    {"$ref": "#"},
]


def damaged(value, draw):
    """`value` with one member, at any depth, replaced by something odd."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 5:
        return draw(st.sampled_from(ODD))
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = damaged(copy[key], draw)
    return copy


@pytest.mark.parametrize("route", VALID)
def test_no_damage_to_a_valid_body_gives_a_500(server, route):
    assert server.post(route, **SHARED, **VALID[route]).status_code == 200

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(st.data())
    def check(data):
        body = damaged(VALID[route] | SHARED, data.draw)
        assert server.http.post(route, content=json.dumps(body)).status_code in (200, 400)

    check()
