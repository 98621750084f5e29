"""What clients really send is honoured or refused by name, on every route."""

import json
import math

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.chat_models import xml_call
from support.serving import events, scripted_server

from headrace.server.content import IMAGE_NOTE

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
CHAT_ROUTES = [CHAT, MESSAGES, RESPONSES]
ROUTES = [*CHAT_ROUTES, "/v1/completions"]
ASK = [{"role": "user", "content": "Go"}]
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
}


def ask(server, route, messages=ASK, **more):
    field = {RESPONSES: "input", "/v1/completions": "prompt"}.get(route, "messages")
    return server.post(route, **{field: "Go" if field == "prompt" else messages}, **more)


def prompt_of(server, route, messages=ASK, **more):
    response = ask(server, route, messages, **more)
    assert response.status_code == 200, response.text
    return server.prompt


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def function(route, name, **more):
    schema = {"type": "object", "properties": {"at": {"type": "string"}}}
    if route == MESSAGES:
        return {"name": name, "input_schema": schema, **more}
    fields = {"name": name, "parameters": schema, **more}
    return {"type": "function", **({"function": fields} if route == CHAT else fields)}


@pytest.fixture(autouse=True)
def says_hello(server):
    server.say("</think>Hello.")


@pytest.mark.parametrize("route", ROUTES)
def test_llama_cpps_values_mean_what_they_mean_there(server, route):
    server.say("x" * 40)
    for limit in ({"max_tokens": -1}, {"n_predict": -1}, {"num_predict": -2}):
        ask(server, route, **limit, seed=-1, repeat_last_n=8, logit_bias=[[15, 1.0], [16, False]])
        request = server.engine.requests[-1]
        assert (request.max_tokens, request.sampling.seed) == (None, None)
        assert request.sampling.logit_bias == {15: 1, 16: -math.inf}
        assert request.sampling.repeat_last_n == 8
    ask(server, route, logit_bias={"15": False, "16": 0}, max_tokens=1)
    assert server.engine.requests[-1].sampling.logit_bias == {15: -math.inf, 16: 0}


@pytest.mark.parametrize("route", ROUTES)
def test_what_would_change_the_output_is_named(server, route):
    changing = {"samplers": ["top_a"], "min_keep": 2, "adaptive_target": 0.3, "n_indent": 4}
    changing |= {"t_max_predict_ms": 5, "reasoning_format": "none", "logit_bias": [["Hi", 1]]}
    for name, value in changing.items():
        assert name in refusal(ask(server, route, **{name: value}))
    neutral = dict.fromkeys(["min_keep", "n_probs", "n_indent", "t_max_predict_ms"], 0)
    assert ask(server, route, **neutral, reasoning_format="auto").status_code == 200


@pytest.mark.parametrize(
    ("route", "field"),
    [
        (CHAT, {"instructions": "Rules"}),
        (CHAT, {"format": "json"}),
        (MESSAGES, {"logprobs": True}),
        (RESPONSES, {"system": "Rules"}),
        ("/v1/completions", {"tools": [function(CHAT, "look")]}),
    ],
)
def test_another_routes_field_does_not_vanish(server, route, field):
    assert next(iter(field)) in refusal(ask(server, route, **field))


@pytest.mark.parametrize("route", ROUTES)
def test_response_format_binds_every_route(server, route):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": 7391}}}
    assert '"7391"' in ask(server, route, response_format=wanted, thinking={}).text


def test_too_many_stop_strings_are_told_the_limit(server):
    error = server.chat(stop=["a"] * 65).json()["error"]
    assert error["param"] == "stop" and "at most 64" in error["message"]
    error = server.chat(stop="a" * 1025).json()["error"]
    assert error["param"] == "stop" and "at most 1024" in error["message"]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_message_is_continued_as_vllm_asks(server, route):
    pair = {"continue_final_message": True, "add_generation_prompt": False}
    messages = [*ASK, {"role": "assistant", "content": "Well,"}]
    assert prompt_of(server, route, messages, **pair).endswith("Well,")
    assert "add_generation_prompt" in refusal(ask(server, route, add_generation_prompt=False))


def test_a_full_context_is_not_called_max_tokens():
    with scripted_server(context=64) as server:
        server.say("x" * 99)
        whole = ask(server, MESSAGES, max_tokens=1000).json()
        last = events(ask(server, MESSAGES, max_tokens=1000, stream=True))[-2]
        assert whole["stop_reason"] == last["delta"]["stop_reason"]
        assert whole["stop_reason"] == "model_context_window_exceeded"
        assert ask(server, MESSAGES, max_tokens=5).json()["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_only_the_newest_question_is_refused_for_an_image(server, route):
    pasted = {"role": "user", "content": [{"type": "text", "text": "See"}, IMAGES[route]]}
    assert IMAGES[route]["type"] in refusal(ask(server, route, [pasted]))
    odd = [IMAGES[route], {"type": "new_kind", "text": 7}]
    for between in ([], [{"role": "assistant", "content": odd}]):
        prompt = prompt_of(
            server, route, [{"role": "system", "content": odd}, pasted, *between, *ASK]
        )
        assert f"See\n{IMAGE_NOTE}" in prompt and "AAAA" not in prompt


TEXT = [{"type": "text", "text": "code 7391"}]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "source": "the wiki", "content": TEXT},
        {"type": "document", "source": {"type": "text", "data": "code 7391"}},
        {"type": "document", "source": {"type": "content", "content": TEXT}},
    ],
)
def test_blocks_that_hold_text_reach_the_prompt(server, block):
    block = block | {"title": "Doors"}
    for content in ([block], [{"type": "tool_result", "tool_use_id": "1", "content": [block]}]):
        prompt = prompt_of(server, MESSAGES, [{"role": "user", "content": content}])
        assert "Doors" in prompt and "code 7391" in prompt and IMAGE_NOTE not in prompt


def test_a_deferred_tool_is_declared_where_it_is_first_referred_to(server):
    deferred = [function(MESSAGES, name, defer_loading=True) for name in ("weather", "calendar")]
    tools = [function(MESSAGES, "search"), *deferred]
    first = prompt_of(server, MESSAGES, tools=tools)
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    history = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search"}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}],
        },
    ]
    server.say(xml_call("weather", at="Oslo"))
    assert (
        ask(server, MESSAGES, ASK + history, tools=tools).json()["content"][0]["name"] == "weather"
    )
    assert "weather" not in first and server.prompt.startswith(first.partition("<think>")[0])
    assert '"name": "weather"' in server.prompt and "calendar" not in server.prompt

    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert "calendar" in prompt_of(server, MESSAGES, tools=[hosted, *deferred])


def test_a_responses_client_runs_its_own_tool_search(server):
    weather = function(RESPONSES, "weather", defer_loading=True)
    search = {"type": "tool_search", "execution": "client", "parameters": weather["parameters"]}
    server.say("</think>" + xml_call("tool_search", at="rain"))
    payloads = events(ask(server, RESPONSES, tools=[search, weather], stream=True))
    (call,) = payloads[-1]["response"]["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"at": "rain"})
    TypeAdapter(list[ResponseStreamEvent]).validate_python(payloads[2:-1])
    first = server.prompt
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [weather]}
    second = prompt_of(server, RESPONSES, [*ASK, call, found], tools=[search, weather])
    assert "weather" not in first and second.startswith(first) and '"name": "weather"' in second


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_forbidding_calls_leaves_the_prompt_alone(server, route):
    server.say("</think>" + xml_call("look", at="sky"))
    tools, prompts, called = [function(route, "look")], set(), []
    for mode in ("auto", "none"):
        choice = {"type": mode} if route == MESSAGES else mode
        answer = ask(server, route, tools=tools, tool_choice=choice, enable_thinking=True).json()
        prompts.add(server.prompt)
        called.append('"name": "look"' in json.dumps(answer.get("output", answer)))
    assert len(prompts) == 1 and called == [True, False]


@pytest.mark.parametrize(
    ("route", "tool"),
    [
        (CHAT, {"type": "custom", "custom": {"name": "patch"}}),
        (MESSAGES, {"type": "bash_20250124", "name": "bash"}),
        (MESSAGES, {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}),
        (MESSAGES, {"type": "a_future_tool"}),
        (RESPONSES, {"type": "shell"}),
        (RESPONSES, {"type": "apply_patch"}),
        (RESPONSES, {"type": "video_read", "execution": "client"}),
    ],
)
def test_a_tool_that_the_client_runs_is_never_skipped(server, route, tool):
    assert tool["type"] in refusal(ask(server, route, tools=[tool]))


@pytest.mark.parametrize(
    ("route", "history"),
    [
        (
            CHAT,
            [
                {
                    "role": "assistant",
                    "function_call": {"name": "f", "arguments": '{"a": "ASKED"}'},
                },
                {"role": "function", "name": "f", "content": "GOT"},
            ],
        ),
        (
            CHAT,
            [
                {"role": "assistant", "tool_calls": [{"custom": {"name": "f", "input": "ASKED"}}]},
                {"role": "tool", "content": "GOT"},
            ],
        ),
        (
            RESPONSES,
            [
                {"type": "shell_call", "call_id": "1", "action": {"commands": ["ASKED"]}},
                {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "GOT"}]},
            ],
        ),
        (
            RESPONSES,
            [
                {"type": "apply_patch_call", "call_id": "1", "operation": {"path": "ASKED"}},
                {"type": "apply_patch_call_output", "call_id": "1", "output": "GOT"},
            ],
        ),
    ],
)
def test_past_calls_of_any_kind_reach_the_prompt(server, route, history):
    call, _, result = prompt_of(server, route, ASK + history).partition("</tool_call>")
    assert "ASKED" in call and "GOT" in result


def test_an_unknown_item_is_refused_only_as_the_newest(server):
    trigger, now = {"type": "compaction_trigger"}, {"type": "current_time_reminder"}
    assert "compaction_trigger" in refusal(ask(server, RESPONSES, [*ASK, trigger]))
    assert "noon" in prompt_of(server, RESPONSES, [trigger, *ASK, now | {"current_time": "noon"}])


def test_a_top_level_system_reaches_a_chat_completion(server):
    assert prompt_of(server, CHAT, system="Rules").startswith("<|im_start|>system\nRules")


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_old_turns_are_dropped_only_on_request(route):
    turns = [
        {"role": r, "content": f"{n:02}" * 10} for n in range(20) for r in ("user", "assistant")
    ]
    with scripted_server(context=512) as server:
        assert "too long" in refusal(ask(server, route, turns + ASK))
        dropped = ask(server, route, turns + ASK, truncation="auto").json()["usage"][
            "dropped_messages"
        ]
        assert 0 < dropped < 40 and server.prompt.count("<|im_end|>") == 41 - dropped


def test_a_response_is_continued_by_its_id(server):
    script = f"Hm.\n</think>\n\n{xml_call('look', at='sky')}"
    server.say(script)
    client, tools = server.openai.responses, [function(RESPONSES, "look", strict=False)]
    with client.stream(model="any", input="Go", tools=tools, instructions="ONCE") as stream:
        first = stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "blue"}
    client.create(model="any", input=[*ASK, *first.output, result], tools=tools)
    resent = server.prompt
    second = client.create(model="any", input=[result], tools=tools, previous_response_id=first.id)
    assert server.prompt == resent and "ONCE" not in resent
    assert Response.model_validate(second.to_dict()).previous_response_id == first.id
    third = client.create(model="any", input="More", previous_response_id=second.id, store=False)
    assert server.prompt.count("<function=look>") == 2 and "blue" in server.prompt
    with pytest.raises(openai.BadRequestError, match="previous_response_id is unknown"):
        client.create(model="any", input="Go", previous_response_id=third.id)


def test_the_operators_defaults_yield_to_a_request():
    settings = {"sampling": {"temperature": 0.25, "max_tokens": 2}, "thinking": False}
    with scripted_server(settings=settings) as server:
        for route in CHAT_ROUTES:
            assert prompt_of(server, route).endswith("</think>\n\n")
            assert prompt_of(server, route, enable_thinking=True, temperature=2).endswith(
                "<think>\n"
            )
            plain, asked = server.engine.requests[-2:]
            assert (plain.sampling.temperature, asked.sampling.temperature) == (0.25, 2)
            assert plain.max_tokens == 2


def test_openais_routes_answer_without_v1(server):
    client = openai.OpenAI(base_url=server.url, api_key="unused")
    assert (
        client.chat.completions.create(model="", messages=ASK).choices[0].message.content
        == "Hello."
    )
    assert client.responses.create(model="", input="Go").output_text == "Hello."
    assert [model.id for model in client.models.list()] == ["test-model"]


@pytest.mark.parametrize(
    ("path", "meant"),
    [("/v1/v1/messages", "/v1/messages"), ("/v1/api/chat", "/api/chat"), ("/v1/audio/", None)],
)
def test_a_base_url_that_is_too_long_is_pointed_out(server, caplog, path, meant):
    caplog.set_level("INFO", "headrace")
    reply = server.post(path)
    assert reply.status_code == 404
    assert ("base URL" in reply.text) == ("base URL" in caplog.text) == bool(meant)
    assert not meant or f"The route is {meant}," in reply.text
