"""Ollama's API, through its own client."""

import json
import time

import ollama
import pytest
from support.chat_models import xml_call
from support.serving import PATIENCE, scripted_server

HELLO = [{"role": "user", "content": "Hello"}]
PICTURE = "aGVsbG8="


def client_of(server, **more):
    return ollama.Client(server.url, timeout=PATIENCE, trust_env=False, verify=False, **more)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as opened:
        yield opened


def weather(city: str, days: int) -> str:
    """Tell the weather."""


def test_a_stream_adds_up_to_the_whole_reply(server, client):
    server.say(f"Hm.\n</think>\n\nÇa va ☃\n\n{xml_call('weather', city='Oslo', days=2)}")
    asked = {"model": "any:latest", "messages": HELLO, "tools": [weather], "think": True}
    whole, parts = client.chat(**asked), list(client.chat(**asked, stream=True))
    assert "Tell the weather." in server.prompt
    for reply in ([whole], parts):
        messages, last = [part.message for part in reply], reply[-1]
        assert "".join(one.thinking or "" for one in messages).strip() == "Hm."
        assert "".join(one.content for one in messages).strip() == "Ça va ☃"
        calls = [call.function for one in messages for call in one.tool_calls or ()]
        assert [(one.name, one.arguments) for one in calls] == [
            ("weather", {"city": "Oslo", "days": 2})
        ]
        assert [part.done for part in reply].count(True) == 1
        assert (last.done_reason, last.model) == ("stop", "any:latest")
        assert last.prompt_eval_count == len(server.engine.requests[-1].prompt)
        assert last.eval_count > 10 and last.total_duration > last.eval_duration > 1

    result = {"role": "tool", "content": "Sleet", "tool_name": "weather"}
    client.chat("any", [*HELLO, whole.message, result], tools=[weather])
    assert server.prompt.index("Oslo") < server.prompt.index("Sleet")


def test_a_final_assistant_message_is_continued(server, client):
    client.chat("any", [*HELLO, {"role": "assistant", "content": "Well,"}])
    assert server.prompt.endswith("Well,")


def test_generate_uses_the_template_unless_raw(server, client):
    server.say("one two three")
    reply = client.generate(
        "any", "Count", system="Be brief.", think=False, options={"stop": ["three"]}
    )
    assert reply.response == "one two " and "system\nBe brief." in server.prompt
    reply = client.generate("any", "Count", raw=True, options={"num_predict": 2}, top_logprobs=3)
    assert (server.prompt, reply.done_reason, reply.eval_count) == ("Count", "length", 2)
    assert "".join(score.token for score in reply.logprobs) == reply.response
    assert [len(score.top_logprobs) for score in reply.logprobs] == [3, 3]


def test_a_format_binds_the_answer(server, client):
    server.say("No JSON here")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema["additionalProperties"] = False
    assert json.loads(client.generate("any", "Hi", format=schema, think=False).response) == {"a": 1}
    reply = client.chat("any", HELLO, format="json", think=False, options={"num_predict": 1})
    assert reply.message.content.startswith("{")


def test_sampling_options_reach_the_engine(server, client):
    same = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 3}
    same |= {"repeat_last_n": 9, "presence_penalty": 0.25, "frequency_penalty": 0.75}
    defaults = {"num_ctx": 2048, "num_gpu": -1, "mirostat": 0, "tfs_z": 1, "num_keep": 4}
    options = same | defaults | {"repeat_penalty": 1.25, "num_predict": -1}
    client.chat("any", HELLO, options=options, keep_alive="1h30m")
    sampling = server.engine.requests[-1].sampling
    assert {name: getattr(sampling, name) for name in same} == same
    assert sampling.repetition_penalty == 1.25


def test_open_webui_puts_more_in_the_options(server, client):
    client.chat("any", HELLO, options={"logit_bias": "15:10, 20: -5", "reasoning_effort": "none"})
    assert server.engine.requests[-1].sampling.logit_bias == {15: 10, 20: -5}
    assert server.prompt.endswith("</think>\n\n")


REFUSED_OPTIONS = {
    "logit_bias": "15",
    "num_ctx": 10**6,
    "num_batch": 64,
    "num_gpu": 3,
    "main_gpu": 1,
    "num_thread": 2,
    "mirostat": 2,
    "tfs_z": 0.5,
    "invented": 1,
    "top_k": "many",
    **dict.fromkeys(("numa", "low_vram", "logits_all", "vocab_only", "embedding_only"), True),
    "use_mlock": True,
    "use_mmap": False,
    "f16_kv": False,
    "penalize_newline": False,
}
REFUSED_FIELDS = {"template": "{{ .Prompt }}", "context": [1], "images": [PICTURE], "width": 64}


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        *((name, {"options": {name: value}}) for name, value in REFUSED_OPTIONS.items()),
        *((name, {name: value}) for name, value in REFUSED_FIELDS.items()),
        ("suffix", {"suffix": "end"}),
        ("system", {"system": "Be brief.", "raw": True}),
        ("keep_alive", {"keep_alive": 0}),
        ("keep_alive", {"keep_alive": "soon"}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, name, asked):
    with pytest.raises(ollama.ResponseError, match=name) as refused:
        client.generate("any", "Hi", **asked)
    assert refused.value.status_code == 400


def test_only_the_newest_question_is_refused_for_an_image(server, client):
    shown = {"role": "user", "content": "Look", "images": [PICTURE]}
    with pytest.raises(ollama.ResponseError, match="image"):
        client.chat("any", [shown])
    client.chat("any", [shown, {"role": "assistant", "content": "Nice"}, *HELLO])
    assert "reads only text.]\nLook" in server.prompt


def test_a_long_chat_loses_its_oldest_turns_unless_told_not_to(server):
    turns = [{"role": role, "content": "x" * 900} for role in ["user", "assistant"] * 3]
    asked = {"messages": [{"role": "system", "content": "Kept"}, *turns, *HELLO], "stream": False}
    assert server.post("/api/chat", **asked).json()["dropped_messages"] in (2, 4, 6)
    assert "Kept" in server.prompt and "Hello" in server.prompt
    assert "too long" in server.post("/api/chat", **asked, truncate=False).json()["error"]


def test_the_model_is_listed_shown_and_ready(client):
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("any")
    assert listed.model == running.model == "test-model" and running.context_length == 4096
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 4096
    assert client.generate("any").done_reason == client.chat("any").done_reason == "load"
    with pytest.raises(ollama.ResponseError, match="/api/pull is not supported"):
        client.pull("a")
    with pytest.raises(ollama.ResponseError, match="not an embedding model"):
        client.embed("a", "b")


def test_the_client_reads_a_wrong_key_keep_alives_and_a_failure_in_a_stream():
    def fail_late(kind):
        time.sleep(0.2)
        raise OSError("the disk has gone")

    settings = {"api_keys": {"k"}, "keep_alive_seconds": 0.05}
    with scripted_server("bare", settings=settings) as server:
        with pytest.raises(ollama.ResponseError, match=r"^the API key is missing"):
            client_of(server).list()
        client = client_of(server, headers={"Authorization": "Bearer k"})
        with pytest.raises(ollama.ResponseError, match="does not support thinking"):
            client.chat("any", HELLO, think=True)
        server.engine.backend.before = fail_late
        parts = client.chat("any", HELLO, stream=True)
        assert next(parts).message.content == ""
        with pytest.raises(ollama.ResponseError, match="the disk has gone"):
            list(parts)
