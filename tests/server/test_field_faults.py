"""Faults that users met in other servers. The parsers' own cases are in tests/text."""

import json

import httpx
import pytest
from support.chat_models import xml_call
from support.serving import events, scripted_server, wait_for

THOUGHT = "Hm.\n</think>\n\n"
ASK = [{"role": "user", "content": "Go"}]


def tool(name="write", **properties):
    parameters = {"type": "object", "properties": properties or {"text": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def reply(server, script, **body):
    """Reasoning, content, calls and finish reason: the same streamed or not, however tokenized."""
    results = []
    for spelt in (False, True)[: 1 if "max_tokens" in body else 2]:
        server.say(script, spelt=spelt)
        (choice,) = server.chat(**body).json()["choices"]
        message = choice["message"]
        calls = [tuple(call["function"].values()) for call in message.get("tool_calls", [])]
        reasoning = message.get("reasoning_content", "")
        results.append((reasoning, message["content"] or "", calls, choice["finish_reason"]))

        chunks = [chunk["choices"][0] for chunk in events(server.chat(stream=True, **body))]
        texts = [
            "".join(chunk["delta"].get(field, "") for chunk in chunks)
            for field in ("reasoning_content", "content")
        ]
        streamed = {}
        for call in (call for chunk in chunks for call in chunk["delta"].get("tool_calls", [])):
            name, arguments = streamed.get(call["index"], (call["function"].get("name"), ""))
            streamed[call["index"]] = name, arguments + call["function"]["arguments"]
        results.append((*texts, list(streamed.values()), chunks[-1]["finish_reason"]))
    assert all(result == results[0] for result in results), results
    return results[0]


def test_several_developer_messages_all_reach_the_prompt_in_order(server):
    roles = [("developer", "FIRST"), ("developer", "SECOND"), ("user", "THIRD")]
    messages = [{"role": role, "content": text} for role, text in roles]
    assert server.chat(messages=messages).status_code == 200
    assert "system\nFIRST\n\nSECOND<|im_end|>\n<|im_start|>user\nTHIRD" in server.prompt
    assert server.post("/v1/responses", instructions="ZEROTH", input=messages).status_code == 200
    assert "system\nZEROTH\n\nFIRST\n\nSECOND<|im_end|>\n<|im_start|>user\nTHIRD" in server.prompt


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_late_system_message_leaves_earlier_tokens_alone(server, path):
    roles = ["system", "user", "assistant", "user", "system"]
    messages = [{"role": role, "content": f"text{index}"} for index, role in enumerate(roles)]
    server.post(path, messages=messages[:-1])
    earlier = server.prompt.rpartition("<|im_end|>")[0]
    assert server.post(path, messages=messages).status_code == 200
    assert server.prompt.startswith(earlier + "\n\ntext4")


def test_hosted_tools_are_skipped_and_namespaces_opened(server, caplog):
    inner = {"type": "function", "name": "lookup", "parameters": {"type": "object"}}
    tools = [
        {"type": "function", "name": "shell"},
        {"type": "web_search"},
        {"type": "namespace", "name": "mcp__docs", "description": "Docs", "tools": [inner]},
    ]
    server.say(THOUGHT + xml_call("lookup"))
    call = server.post("/v1/responses", input="Go", tools=tools).json()["output"][-1]
    assert '"name": "shell"' in server.prompt and '"name": "lookup"' in server.prompt
    assert (call["namespace"], call["name"]) == ("mcp__docs", "lookup")
    assert "skipped the tool of type 'web_search'" in caplog.text


@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
def test_a_call_that_ends_the_thinking_is_made(server, ending):
    script = f"Hm.\n{xml_call('write', text='a')}{ending}"
    expected = ("Hm.", "", [("write", '{"text": "a"}')], "tool_calls")
    assert reply(server, script, tools=[tool()]) == expected


def test_a_call_drafted_while_thinking_is_not_made(server):
    draft, real = xml_call("write", text="draft"), xml_call("write", text="real")
    assert reply(server, f"{draft}</think>No.", tools=[tool()]) == (draft, "No.", [], "stop")
    expected = (draft, "", [("write", '{"text": "real"}')], "tool_calls")
    assert reply(server, f"{draft}</think>{real}", tools=[tool()]) == expected


def test_arguments_are_typed_by_the_schema_and_sent_as_a_string(server):
    declared = tool(
        status={"anyOf": [{"type": "string", "enum": ["open"]}, {"enum": ["completed"]}]},
        count={"anyOf": [{"type": "integer"}, {"type": "null"}]},
        digits={"type": "string"},
        word={"type": "string"},
        ids={"$ref": "#/$defs/Ids"},
    )
    declared["function"]["parameters"]["$defs"] = {"Ids": {"type": "array"}}
    call = xml_call("write", status="completed", count=5, digits=123, word="null", ids="[1,2]")
    ((_, arguments),) = reply(server, THOUGHT + call, tools=[declared])[2]
    assert list(json.loads(arguments).values()) == ["completed", 5, "123", "null", [1, 2]]


def test_indentation_and_final_newline_survive(server):
    script = THOUGHT + xml_call("write", text="    naïve 🙂\n")
    ((_, arguments),) = reply(server, script, tools=[tool()])[2]
    assert json.loads(arguments) == {"text": "    naïve 🙂\n"}


def test_the_token_limit_never_passes_off_half_a_call(server):
    script = THOUGHT + xml_call("write", text="x" * 200)
    assert reply(server, script, tools=[tool()], max_tokens=45) == ("Hm.", "", [], "length")


def test_streamed_calls_have_their_own_indices_and_ids(server):
    server.say(f"{THOUGHT}{xml_call('write', text='a')}\n{xml_call('write', text='b')}")
    request = {"model": "any", "messages": ASK, "tools": [tool()]}
    with server.openai.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices
    (whole,) = server.openai.chat.completions.create(**request).choices
    calls = streamed.message.tool_calls
    assert [call.index for call in calls] == [0, 1] and calls[0].id != calls[1].id
    assert streamed.finish_reason == whole.finish_reason == "tool_calls"
    for message in (streamed.message, whole.message):
        arguments = [call.function.arguments for call in message.tool_calls]
        assert arguments == ['{"text": "a"}', '{"text": "b"}']


def test_a_stop_string_does_not_fire_inside_thinking(server):
    assert len(server.text.tokenizer.encode(" END")) == 2
    script = "Say END last.\n</think>\n\n42 END x"
    assert reply(server, script, stop="END") == ("Say END last.", "42 ", [], "stop")


@pytest.mark.parametrize("thinking", [True, False])
def test_a_schema_binds_the_answer_and_not_the_thinking(server, thinking):
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer", "maximum": 9, "minimum": 0}},
    }
    schema |= {"required": ["n"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    server.say(THOUGHT * thinking + "I will not write JSON.")
    body = server.chat(response_format=wanted, enable_thinking=thinking).json()
    message = body["choices"][0]["message"]
    assert message.get("reasoning_content") == ("Hm." if thinking else None)
    assert json.loads(message["content"])["n"] in range(10)


def send_and_hold(server, **body):
    """Send a request on a socket of our own, which the caller closes to hang up."""
    payload = json.dumps({"max_tokens": 10**6, "ignore_eos": True} | body)
    return server.connect("/v1/completions", payload.encode())


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_cancels_in_the_queue_in_prefill_and_in_decode(stream):
    with scripted_server(sequences=1, delay=0.02, context=100_000, chunk=16) as server:
        status, backend = server.engine.status, server.engine.backend
        with send_and_hold(server, prompt=[1, 2], stream=stream):
            wait_for(lambda: len(backend.steps) > 2)
            with send_and_hold(server, prompt=[3], stream=stream):
                wait_for(lambda: status().waiting == 1)
            wait_for(lambda: status().waiting == 0)
            assert status().running == 1
        server.wait_until_idle()

        with send_and_hold(server, prompt=[4] * 90_000, stream=stream):
            wait_for(lambda: backend.pieces)
        server.wait_until_idle()
        assert sum(span.length for _, span in backend.pieces) < 9_000
        assert server.chat(max_tokens=1).json()["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_keep_alives_flow_through_a_silent_prefill_and_a_held_call(path):
    with scripted_server(delay=0.005, chunk=8, settings={"keep_alive_seconds": 0.02}) as server:
        server.say("</think>" + xml_call("write", text="x"))
        function = {"name": "write", "input_schema": {}}
        body = {"messages": ASK, "input": ASK, "stream": True, "thinking": {"type": "enabled"}}
        body["tools"] = [function | ({} if "messages" in path else tool())]
        waiting = []  # at each keep-alive: whether decoding had begun
        with httpx.stream("POST", server.url + path, json=body, trust_env=False) as response:
            for line in response.iter_lines():
                if line.startswith(":"):
                    waiting.append(len(server.engine.backend.steps) > 1)
                elif line:
                    last = line
        assert set(waiting) == {False, True}
        assert any(end in last for end in ("[DONE]", "message_stop", "response.completed"))


def test_a_prompt_is_answered_or_refused_at_once_by_the_real_limit():
    with scripted_server(context=512) as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 512
        for length in (511, 512):
            body = server.post("/v1/completions", prompt=[7] * length).json()
            assert body["choices"][0]["finish_reason"] == "length"
        for length in (513, 5000):
            response = server.post("/v1/completions", prompt=[7] * length, stream=True)
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
            assert f"{length} tokens > 512" in error["message"]
