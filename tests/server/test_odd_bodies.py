"""Whatever is put in a field of Ollama's and llama.cpp's routes gets an answer or a refusal."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.coding import coding_server

CALL = {"id": "c", "function": {"name": "f", "arguments": {"a": 1}}}
MESSAGES = [
    {"role": "user", "content": "Hi", "images": []},
    {"role": "assistant", "content": "", "thinking": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_name": "f", "tool_call_id": "c"},
]
TOOLS = [{"function": {"name": "f", "description": "", "parameters": {"type": "object"}}}]
OLLAMA = {
    "model": "m",
    "stream": True,
    "think": False,
    "keep_alive": "5m",
    "truncate": True,
    "top_logprobs": 1,
    "shift": False,
    "options": {"num_predict": 4, "num_ctx": 8, "num_gpu": -1, "seed": 1, "stop": ["x"]},
}
OLLAMA["options"] |= {"logit_bias": "1:2", "reasoning_effort": "none", "temperature_last": True}
LLAMACPP = {
    "stream": False,
    "n_predict": 4,
    "n_probs": 1,
    "n_indent": 2,
    "t_max_predict_ms": 9,
    "samplers": ["top_k", "temperature"],
    "adaptive_target": -1,
    "response_fields": ["content"],
    "logit_bias": [[1, False]],
    "n": 1,
}
BODIES = {
    "/api/chat": OLLAMA | {"messages": MESSAGES, "tools": TOOLS},
    "/api/generate": OLLAMA
    | {"prompt": "a", "suffix": "", "system": "", "raw": False, "format": ""},
    "/api/show": {"model": "m", "name": "m"},
    "/completion": LLAMACPP | {"prompt": ["a", 1]},
    "/infill": LLAMACPP | {"input_prefix": "a", "input_extra": [{"filename": "f", "text": "t"}]},
    "/apply-template": {"messages": MESSAGES, "tools": TOOLS},
    "/v1/completions": {"prompt": "a", "suffix": "b", "echo": False, "n": 1, "samplers": "kt"},
}
ODD = [None, True, 0, -1, 2**63, 10**400, 1e308, "", "\ud83d", "\0", "x" * 3000, [], {}, [[]]]
VALUES = st.recursive(
    st.sampled_from(ODD) | st.integers(-3, 300) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def coder():
    with coding_server() as server:
        server.say("a\n b")
        yield server


def places(value):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("path", BODIES)
def test_the_bodies_are_answered_as_they_stand(coder, path):
    assert coder.post(path, **BODIES[path]).status_code == 200


@settings(max_examples=300, deadline=None, derandomize=True)
@given(path=st.sampled_from(list(BODIES)), data=st.data())
def test_no_value_causes_a_server_error(coder, path, data):
    body = copy.deepcopy(BODIES[path])
    for _ in range(data.draw(st.integers(1, 2))):
        container, key = data.draw(st.sampled_from(list(places(body))))
        container[key] = copy.deepcopy(data.draw(VALUES))
    response = coder.http.post(path, content=json.dumps(body))
    assert response.status_code in (200, 400), response.text
    for line in filter(None, response.text.split("\n")):
        if line != "data: [DONE]":
            assert ("error" in json.loads(line.removeprefix("data: "))) == response.is_error
