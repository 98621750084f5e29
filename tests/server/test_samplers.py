"""The samplers of llama.cpp and vLLM, from a request's fields to its reply."""


def content(server, **fields):
    body = server.chat(enable_thinking=False, temperature=0, max_tokens=30, **fields).json()
    return body["choices"][0]["message"]["content"], body["usage"]["completion_tokens"]


def test_min_tokens_outlasts_the_models_own_ending(server):
    server.say("Hi.")
    assert content(server)[1] < 10 <= content(server, min_tokens=10)[1]


def test_a_bad_word_is_not_said_with_or_without_its_space(server):
    server.say("cat, and a cat.")
    assert content(server)[0].count("cat") == 2
    assert "cat" not in content(server, bad_words=["cat"])[0]
    assert server.chat(bad_words=[""]).status_code == 400


def test_dry_cuts_a_repeat_short_unless_a_breaker_lies_within_it(server):
    script = "1:2:3:1:2:3:1:2:3"
    server.say(script)
    assert content(server, dry_multiplier=100)[0] == script
    assert content(server, dry_multiplier=100, dry_sequence_breakers=[])[0] != script


def test_the_filters_reach_the_engine(server):
    filters = {"typical_p": 0.9, "top_n_sigma": 2, "xtc_probability": 0.5, "xtc_threshold": 0.2}
    content(server, **filters)
    sampling = server.engine.requests[-1].sampling
    assert {name: getattr(sampling, name) for name in filters} == filters
