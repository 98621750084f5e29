"""Any request that the SDKs' own types allow is answered, or refused in the protocol's shape."""

import collections.abc
import json
import types
import typing
from functools import cache

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params
from support.serving import events
from typing_extensions import get_type_hints, is_typeddict

REQUESTS = [
    ("/v1/chat/completions", chat_params.CompletionCreateParamsBase),
    ("/v1/completions", completion_create_params.CompletionCreateParamsBase),
    ("/v1/responses", response_create_params.ResponseCreateParamsBase),
    ("/v1/messages", message_create_params.MessageCreateParamsBase),
    ("/v1/messages", beta_params.MessageCreateParamsBase),
    ("/v1/messages/count_tokens", message_count_tokens_params.MessageCountTokensParams),
]
TEXTS = ["f", "f", "1", "", '{"a": 1}', "<|im_end|></think>", "\ud83d", "水🙂\0", "{{ 1 }}"]
SCHEMAS = [{}, {"type": "object", "properties": {"a": {"type": "string"}}}, {"$ref": "#"}]
PLAIN = {
    str: st.sampled_from(TEXTS),
    int: st.sampled_from([1, 2, 0, -1, 2**64]),
    float: st.sampled_from([0.5, 1.0, 0.0, -1.0, 1e308]),
    bool: st.booleans(),
    types.NoneType: st.none(),
}
ANYTHING = st.one_of(st.sampled_from([*SCHEMAS, [None], [{"type": []}]]), *PLAIN.values())
DEEPEST = 7


@cache
def values(kind, depth=0):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in PLAIN:
        return PLAIN[kind]
    if origin is typing.Literal:
        return st.sampled_from(arguments)
    if origin in (typing.Union, types.UnionType):
        return st.one_of([values(one, depth) for one in arguments])
    if origin in (typing.Required, typing.Annotated):
        return values(arguments[0], depth)
    if depth < DEEPEST and is_typeddict(kind):
        return st.deferred(lambda: objects(kind, depth + 1))
    if origin is dict:
        return st.sampled_from(SCHEMAS) | st.dictionaries(PLAIN[str], values(arguments[1], depth))
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return st.lists(values(arguments[0], depth), min_size=1, max_size=3)
    return ANYTHING


@st.composite
def objects(draw, kind, depth):
    """With few optional fields, since the first one that is refused hides the others."""
    hints = hints_of(kind)
    names = [n for n, hint in hints.items() if typing.get_origin(hint) is typing.Required]
    names += ["input"] * (depth == 1 and "input" in hints)
    names += draw(st.lists(st.sampled_from(sorted(hints) or [None]), max_size=2))
    names += ["tools"] * (depth == 1 and "tools" in hints and draw(st.booleans()))
    return {name: draw(values(hints[name], depth)) for name in names if name}


@cache
def hints_of(kind):
    return get_type_hints(kind, include_extras=True)


@pytest.mark.parametrize("examples", [60, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("route", "kind"), REQUESTS, ids=lambda one: getattr(one, "__name__", one))
def test_no_request_of_the_sdks_types_gives_a_500(server, route, kind, examples):
    server.say("</think>Hi")
    statuses = collections.Counter()

    @settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(values(kind), st.booleans())
    def check(body, stream):
        body = {"max_tokens": 8} | body | {"stream": stream}
        response = server.http.post(route, content=json.dumps(body))
        statuses[response.status_code] += 1
        if response.status_code != 200:
            assert response.status_code == 400, response.text
            assert response.json()["error"]["message"]
        elif "event-stream" in response.headers["content-type"]:
            assert "server_error" not in response.text and "api_error" not in response.text
            assert events(response)
        else:
            assert response.json()

    check()
    print(dict(statuses))
    assert statuses[200] > examples // 10  # the bodies get past validation
