"""OpenAI's three generating routes, read by the official client and checked against its types."""

import itertools
import math

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.chat_models import xml_call
from support.serving import events, scripted_server

from headrace.engine.requests import SamplingParams
from headrace.errors import InferenceError

ASK = [{"role": "user", "content": "Go"}]
FUNCTION = {"name": "look", "parameters": {"properties": {"at": {"type": "string"}}}}
RESPONSE_TOOL = {"type": "function", "strict": False, **FUNCTION}
SCRIPT = f"Hm.\n</think>\n\nLooking 🙂\n\n{xml_call('look', at='sky')}"


def test_chat_replies_and_chunks_have_the_sdks_types(server):
    server.say(SCRIPT)
    body = {"tools": [{"type": "function", "function": FUNCTION}], "top_logprobs": 2, "n": 2}
    whole = ChatCompletion.model_validate(server.chat(**body).json(), strict=True)
    streamed = server.chat(**body, stream=True, stream_options={"include_usage": True})
    chunks = [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in events(streamed)]
    assert streamed.text.endswith("data: [DONE]\n\n") and chunks[-1].choices == []
    assert [choice.message.content for choice in whole.choices] == ["Looking 🙂"] * 2
    ended = [one.index for chunk in chunks for one in chunk.choices if one.finish_reason]
    assert sorted(ended) == [0, 1]

    tokenizer, usage = server.text.tokenizer, chunks[-1].usage
    assert (
        usage.prompt_tokens == whole.usage.prompt_tokens == len(server.engine.requests[-1].prompt)
    )
    assert usage.completion_tokens == 2 * (len(tokenizer.encode(SCRIPT)) + 1)
    assert usage.completion_tokens_details.reasoning_tokens == 2 * len(
        tokenizer.encode("Hm.\n</think>")
    )
    assert (
        usage.prompt_tokens - 16 < usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens
    )
    scores = whole.choices[0].logprobs.content
    assert bytes(b for score in scores for b in score.bytes).decode() == SCRIPT.split("</think>")[1]
    firsts = (one for chunk in chunks for one in chunk.choices if one.logprobs and not one.index)
    assert [one.logprobs.content[0] for one in firsts] == scores
    assert scores[0].top_logprobs[1].logprob == pytest.approx(-30, abs=1e-3)


def test_every_sampling_parameter_reaches_the_engine_over_the_models_defaults():
    with scripted_server(sampling={"temperature": 0.6, "top_k": 20}) as server:
        server.chat(temperature=None)
        sampling = server.engine.requests[-1].sampling
        assert (sampling.temperature, sampling.top_k) == (0.6, 20)
        given = {"temperature": 0, "top_p": 0.5, "min_p": 0.1, "repetition_penalty": 1.1}
        given |= {"presence_penalty": 1, "frequency_penalty": -1}
        server.chat(**given, top_k=-1, logit_bias={"5": -100}, seed=7, n=2, cache_prompt=False)
        first, second = server.engine.requests[-2:]
        assert first.sampling == SamplingParams(**given, top_k=0, logit_bias={5: -100}, seed=7)
        assert second.sampling.seed == 8 and not first.reuse


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"think": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
    ],
)
def test_each_way_to_switch_thinking_off(server, switch):
    server.say("Plain.")
    assert server.chat(**switch).json()["choices"][0]["message"]["content"] == "Plain."
    assert server.prompt.endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("field", "named"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"min_tokens": 5, "stop": "x"}, "min_tokens"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"temperature": -1}, "temperature"),
        ({"n": 1000}, "n"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"function": {"name": "absent"}}}, "absent"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, field, named):
    response = server.chat(**field)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]


def test_values_that_change_nothing_are_accepted(server):
    assert server.chat(typical_p=1.0, mirostat=0, user="me", stop=None, tools=[]).status_code == 200


def test_completions_take_text_ids_and_batches(server):
    server.say(lambda prompt: prompt.upper())
    encode = server.text.tokenizer.encode

    def texts(prompt, **more):
        body = server.post("/v1/completions", prompt=prompt, **more).json()
        return [choice.text for choice in Completion.model_validate(body, strict=True).choices]

    assert texts("ab") == texts(encode("ab")) == ["AB"]
    assert (
        texts(["ab", "c"], n=2) == texts([encode("ab"), encode("c")], n=2) == ["AB"] * 2 + ["C"] * 2
    )
    assert texts("ab", echo=True) == ["abAB"] and texts("ab", echo=True, max_tokens=0) == ["ab"]
    assert texts("xyz", stop_token_ids=encode("Y")) == ["X"]
    stream = server.openai.completions.create(model="any", prompt="xyz", stream=True)
    assert [chunk.choices[0].text for chunk in stream] == ["X", "Y", "Z", ""]
    endless = server.post("/v1/completions", prompt="x", max_tokens=40, ignore_eos=True).json()
    assert endless["usage"]["completion_tokens"] == 40


def test_echo_scores_the_prompt_too(server):
    server.say("!")
    (choice,) = server.openai.completions.create(
        model="", prompt="éq", echo=True, logprobs=1
    ).choices
    scores = choice.logprobs
    assert scores.tokens == ["bytes:\\xc3", "bytes:\\xa9", "q", "!"]
    assert scores.text_offset == [0, 1, 1, 2]
    uniform = -math.log(server.text.tokenizer.size)
    asked = {"prompt": "éq", "echo": True, "logprobs": 1, "stream": True}
    chunks = [chunk["choices"][0] for chunk in events(server.post("/v1/completions", **asked))]
    for name, column in scores:
        assert [one["logprobs"][name][0] for one in chunks if one["logprobs"]] == column
    assert scores.token_logprobs == pytest.approx([None, uniform, uniform, 0], abs=1e-4)


def test_response_events_have_the_sdks_types_and_order(server):
    server.say(SCRIPT)
    body = {"input": "Go", "tools": [RESPONSE_TOOL]}
    payloads = events(server.post("/v1/responses", **body, stream=True))
    stream = TypeAdapter(list[ResponseStreamEvent]).validate_python(payloads)
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    kinds = [event.type.removeprefix("response.") for event in stream]

    def text_item(stem):
        inner = ["content_part.added", f"{stem}.delta", f"{stem}.done", "content_part.done"]
        return ["output_item.added", *inner, "output_item.done"]

    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        *("created", "in_progress", *text_item("reasoning_text"), *text_item("output_text")),
        *("output_item.added", *call, "output_item.done", "completed"),
    ]
    whole = Response.model_validate(server.post("/v1/responses", **body).json())
    for response in (whole, stream[-1].response):
        thought, _, made = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "Looking 🙂")
        assert (made.name, made.arguments) == ("look", '{"at": "sky"}')


def test_a_response_sent_back_as_input_renders_as_the_model_wrote_it(server):
    script = f"Hm.\n</think>\n\n{xml_call('look', at='sky')}"
    server.say(script)
    client = server.openai.responses
    with client.stream(model="any", input=ASK, tools=[RESPONSE_TOOL]) as stream:
        output = stream.get_final_response().output
    first = server.prompt
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "blue"}
    second = client.create(model="any", input=[*ASK, *output, result], tools=[RESPONSE_TOOL])
    assert server.prompt.startswith(f"{first}{script}<|im_end|>") and "blue" in server.prompt
    written = len(server.text.tokenizer.encode(first + script))
    assert second.usage.input_tokens_details.cached_tokens >= written - 16


def test_a_custom_tool_takes_free_text(server):
    server.say("</think>" + xml_call("patch", input="*** Begin\n+ 1"))
    payloads = events(
        server.post(
            "/v1/responses", input="Go", tools=[{"type": "custom", "name": "patch"}], stream=True
        )
    )
    (call,) = Response.model_validate(payloads[-1]["response"]).output
    assert (call.type, call.input) == ("custom_tool_call", "*** Begin\n+ 1")


def test_a_response_cut_short_is_incomplete_and_leaves_its_call_out(server):
    server.say("</think>" + xml_call("look", at=" parameter" * 400))
    body = {"input": "Go", "tools": [RESPONSE_TOOL], "max_output_tokens": 300}
    last = events(server.post("/v1/responses", **body, stream=True))[-1]
    assert (last["type"], last["response"]["output"]) == ("response.incomplete", [])
    whole = server.post("/v1/responses", **body).json()
    assert (whole["output"], whole["incomplete_details"]) == ([], {"reason": "max_output_tokens"})


def test_a_hosted_conversation_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="conversation"):
        server.openai.responses.create(model="any", input="Go", conversation="conv_1")


def test_a_failure_in_the_engine_ends_one_reply_in_each_protocols_way():
    def fail(kind):
        raise InferenceError("the disk has gone")

    with scripted_server() as server:
        working, server.engine.backend.before = server.engine.backend.before, fail
        with pytest.raises(openai.APIError, match="the disk has gone"):
            list(server.openai.chat.completions.create(model="any", messages=ASK, stream=True))
        assert (
            events(server.post("/v1/responses", input="Go", stream=True))[-1]["type"]
            == "response.failed"
        )
        assert events(server.post("/v1/messages", messages=ASK, stream=True))[-1]["type"] == "error"
        assert server.chat().status_code == 500
        server.engine.backend.before = working
        assert server.chat().status_code == 200
