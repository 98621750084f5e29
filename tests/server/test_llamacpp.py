"""llama.cpp's own routes, and fill-in-the-middle."""

import pytest
from support.chat_models import TEMPLATES
from support.coding import FILE, MIDDLE, PREFIX, REPOSITORY, SUFFIX, coding_server
from support.serving import events


@pytest.fixture(scope="module")
def coder():
    with coding_server() as server:
        yield server


def test_a_completion_streams_or_comes_whole_and_says_why_it_ended(coder):
    coder.say("one two")
    for asked, text, ending in [
        ({}, "one two", "eos"),
        ({"n_predict": 3}, "one", "limit"),
        ({"stop": ["two"]}, "one ", "word"),
    ]:
        whole = coder.post("/completion", prompt=[72, "ell", 111], **asked).json()
        parts = events(coder.post("/completion", prompt="Hello", stream=True, **asked))
        assert whole["content"] == "".join(part["content"] for part in parts) == text
        assert whole["stop_type"] == parts[-1]["stop_type"] == ending
        assert [part["stop"] for part in parts].count(True) == 1
        assert whole["tokens_evaluated"] == 5 and parts[-1]["tokens_cached"] == 4
    assert whole["stopping_word"] == "two" and whole["timings"]["predicted_per_second"] > 0


def test_probabilities_come_with_their_ids(coder):
    coder.say("ab")
    scores = coder.post("/completion", prompt="x", n_probs=2).json()["completion_probabilities"]
    assert [(one["id"], one["token"]) for one in scores] == [(97, "a"), (98, "b")]
    assert [(one["top_logprobs"][0]["id"], len(one["top_logprobs"])) for one in scores] == [
        (97, 2),
        (98, 2),
    ]


def test_only_the_listed_samplers_apply(coder):
    coder.post("/completion", prompt="x", top_k=5, min_p=0.5, temperature=2, samplers=["top_k"])
    sampling = coder.engine.requests[-1].sampling
    assert (sampling.top_k, sampling.min_p, sampling.top_p, sampling.temperature) == (5, 0, 1, 1)


@pytest.mark.parametrize(
    ("samplers", "last"),
    [
        ("edskypmxt", True),
        (["Top-K", "temp", "min_p"], False),
        (["min_p", "top_k", "temperature"], True),
        (["xtc", "top_p", "temperature", "dry"], True),  # the first and the last are off
    ],
)
def test_any_order_that_gives_one_of_ours_is_honoured(coder, samplers, last):
    assert coder.chat(samplers=samplers, temperature=2).status_code == 200
    assert coder.engine.requests[-1].sampling.temperature_last is last


def test_sillytaverns_defaults_are_honoured_on_each_route(coder):
    order = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature adaptive_p"
    body = {
        "samplers": order.split(),
        "temperature": 0.7,
        "top_p": 0.5,
        "top_k": 40,
        "n_probs": 10,
        "max_new_tokens": 2,
        "max_tokens": 2,
        "n_predict": 2,
        "num_predict": 2,
        "n": 1,
        "repetition_penalty": 1.2,
        "repeat_penalty": 1.2,
        "repeat_last_n": 0,
        "typical_p": 1,
        **dict.fromkeys(("min_p", "top_a", "mirostat", "mirostat_mode", "min_keep"), 0),
        **dict.fromkeys(("top_n_sigma", "min_tokens", "dry_penalty_last_n", "skew"), 0),
        "skip_special_tokens": True,
        "include_reasoning": True,
        "ignore_eos": False,
        "tfs": 1,
        "adaptive_target": -0.01,
        "grammar": "",
        "logit_bias": [],
        "stop": [],
    }
    coder.say("ab")
    chat = coder.chat(**body, enable_thinking=False).json()["choices"][0]["logprobs"]["content"]
    text = coder.post("/v1/completions", prompt="x", **body).json()["choices"][0]["logprobs"]
    own = coder.post("/completion", prompt="x", logprobs=10, **body).json()
    for score in chat[0], own["completion_probabilities"][0]:
        assert len(score["top_logprobs"]) == 10
    assert text["tokens"] == ["a", "b"] and len(text["top_logprobs"][0]) == 10
    sampling = coder.engine.requests[-1].sampling
    assert (sampling.temperature, sampling.top_p, sampling.temperature_last) == (0.7, 0.5, True)


@pytest.mark.parametrize(
    "asked",
    [
        {"samplers": ["top_p", "top_k"]},
        {"samplers": ["top_p", "temperature", "min_p"], "temperature": 2},
        {"samplers": ["temperature", "temperature"], "temperature": 2},
        {"prompt": ["a", "b"]},
        {"return_tokens": True},
        {"n_cmpl": 2},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(coder, asked):
    response = coder.post("/completion", **{"prompt": "x"} | asked)
    assert response.status_code == 400 and next(iter(asked)) in response.json()["error"]["message"]


def test_every_route_fills_the_same_gap_and_code_stays_text(coder):
    coder.say(f"1{FILE}another file")
    prefix, suffix = f"a = '{MIDDLE}' + ", "\nprint(a)"
    asked = {"prompt": prefix, "suffix": suffix, "stream": False}
    answers = [
        coder.post("/infill", input_prefix=prefix, input_suffix=suffix).json()["content"],
        coder.post("/v1/completions", **asked).json()["choices"][0]["text"],
        coder.post("/api/generate", **asked).json()["response"],
    ]
    assert answers == ["1"] * 3
    before, after, middle = map(coder.text.tokenizer.controls.get, (PREFIX, SUFFIX, MIDDLE))
    expected = [before, *prefix.encode(), after, *suffix.encode(), middle]
    assert [list(request.prompt) for request in coder.engine.requests[-3:]] == [expected] * 3
    assert "insert" in coder.post("/api/show", model="any").json()["capabilities"]


def test_a_request_of_llama_vim_gets_the_rest_of_its_block(coder):
    coder.say("1\n    y = 2\n  z = 3\n" + "more " * 50)
    asked = {
        "input_prefix": "def f():\n",
        "prompt": "    x = ",
        "input_suffix": "\n",
        "input_extra": [
            {"filename": "old.py", "text": "o" * 400},
            {"filename": "a.py", "text": "A"},
        ],
        "n_indent": 4,
        "samplers": ["top_k", "top_p", "infill"],
        "t_max_predict_ms": 60_000,
        "response_fields": ["content", "timings/predicted_n", "truncated"],
    }
    answer = coder.post("/infill", **asked).json()
    assert answer == {"content": "1\n    y = 2\n  ", "timings/predicted_n": 15, "truncated": False}
    assert coder.prompt == (
        f"{REPOSITORY}myproject\n{FILE}a.py\nA{FILE}filename\n"
        f"{PREFIX}def f():\n    x = {SUFFIX}\n{MIDDLE}"
    )
    hurried = coder.post("/infill", **asked | {"t_max_predict_ms": 1e-6}).json()
    assert hurried["content"] == "1\n"


def test_props_and_the_template_show_what_a_chat_would_get(coder):
    messages = [{"role": "user", "content": "Hello"}]
    coder.say("Hi")
    coder.chat(messages=messages)
    assert coder.post("/apply-template", messages=messages).json() == {"prompt": coder.prompt}
    props, used = coder.http.get("/props").json(), coder.engine.requests[-1].sampling
    settings = props["default_generation_settings"]
    assert props["chat_template"] == TEMPLATES["bare"] and settings["n_ctx"] == 512
    assert (settings["params"]["top_k"], settings["params"]["min_p"]) == (used.top_k, used.min_p)
