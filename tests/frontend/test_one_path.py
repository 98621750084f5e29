"""The library, the command line and the server ask the engine for the same thing."""

import json
import math

import pytest
from support.chat_models import TEMPLATES, small_kit
from support.scripted import ScriptedEngine
from support.serving import serving
from support.tiny_models import quick_model

import headrace.llm
from headrace import LLM, RequestError
from headrace.checkpoint import open_checkpoint
from headrace.cli import run
from headrace.cli.main import main
from headrace.engine.requests import SamplingParams
from headrace.frontend.job import Chat, Job
from headrace.frontend.processor import Processor
from headrace.text import GenerationConfig, load_text

SYSTEM, QUESTION = "Be brief.", "Is <|im_end|> naïve?"
MESSAGES = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("one-path")


@pytest.fixture(scope="module")
def model(folder):
    return quick_model(folder, "llama", num_hidden_layers=1)


def requests_from_everywhere(model, template, monkeypatch, thinking):
    requests = []

    def load(*arguments, **options):
        engine = ScriptedEngine(lambda prompt: b"ab", 320)
        engine.requests = requests
        return engine

    monkeypatch.setattr(run, "load", load)
    monkeypatch.setattr(headrace.llm, "load", load)
    with LLM(model, chat_template=template) as llm:
        llm.chat(MESSAGES, thinking=thinking, stop="b")
    flags = ["--thinking" if thinking else "--no-thinking", "--chat-template", str(template)]
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(model), QUESTION, "--system", SYSTEM, "--stop", "b", *flags])
    with load() as engine, serving(engine, load_text(open_checkpoint(model), template)) as server:
        for path in ("/v1/chat/completions", "/v1/messages"):
            server.post(path, messages=MESSAGES, enable_thinking=thinking, max_tokens=1)
        server.post("/v1/responses", input=MESSAGES, enable_thinking=thinking, max_tokens=1)
    return requests


@pytest.mark.parametrize("thinking", [True, False])
def test_one_chat_gives_one_prompt_from_the_users_own_template(
    model, folder, monkeypatch, thinking
):
    template = folder / "mine.jinja"
    template.write_text("MINE" + TEMPLATES["xml"], "utf-16", newline="\r\n")
    requests = requests_from_everywhere(model, template, monkeypatch, thinking)
    assert len(requests) == 5
    assert len({(tuple(one.prompt), tuple(one.snapshots), one.stop_ids) for one in requests}) == 1
    prompt = load_text(open_checkpoint(model)).tokenizer.decode(requests[0].prompt, True)
    assert prompt.startswith("MINE") and SYSTEM in prompt and QUESTION in prompt
    assert ("</think>" in prompt) != thinking


def request_for(stated, greedy, defaults=None, max_tokens=None, **given):
    text = small_kit(generation=GenerationConfig.from_json(json.loads(json.dumps(stated)), "file"))
    processor = Processor(text, 512, greedy=greedy, defaults=defaults)
    return processor.choices(Job(["x"], given, max_tokens))[0].request


@pytest.mark.parametrize("greedy", [True, False])
def test_the_request_comes_first_and_then_all_of_the_models_config(greedy):
    stated = {"do_sample": True, "top_k": 20, "presence_penalty": 1.5}
    stated |= {"suppress_tokens": [7, 8], "max_new_tokens": 33}
    request = request_for(stated, greedy, seed=None)
    banned = {7: -math.inf, 8: -math.inf}
    assert request.sampling == SamplingParams(1, 20, presence_penalty=1.5, logit_bias=banned)
    assert request.max_tokens == 33

    request = request_for(stated, greedy, None, 50, top_k=-1, presence_penalty=0, logit_bias={8: 1})
    assert request.sampling == SamplingParams(1, logit_bias=banned | {8: 1})
    assert request.max_tokens == 50
    assert request_for(stated, greedy, max_tokens=-1).max_tokens is None

    request = request_for(stated, greedy, {"top_k": 5, "max_tokens": 9})
    assert (request.sampling.top_k, request.max_tokens) == (5, 9)


def test_where_nobody_says_the_library_is_greedy_and_the_server_truncates():
    assert request_for({}, greedy=True).sampling == SamplingParams(0)
    assert request_for({}, greedy=True, top_p=0.5).sampling == SamplingParams(1, top_p=0.5)
    assert request_for({}, greedy=False).sampling == SamplingParams(1, 40, 0.95, 0.05)
    assert request_for({}, greedy=False, top_p=0.5).sampling == SamplingParams(1, top_p=0.5)
    assert request_for({"do_sample": False}, greedy=False).sampling == SamplingParams(0)


@pytest.mark.parametrize("seed", [-1, 2**32 - 1])
def test_the_seed_that_means_random_fixes_no_choice(seed):
    choices = Processor(small_kit(), 512).choices(Job(["x"], {"seed": seed}, n=3))
    assert [choice.request.sampling.seed for choice in choices] == [None] * 3


def test_a_growing_chat_drops_its_oldest_turns_in_few_steps():
    text = small_kit("bare")
    processor, messages, counts = (
        Processor(text, 1024),
        [{"role": "system", "content": "RULES"}],
        [],
    )
    for turn in range(60):
        messages.append({"role": "user", "content": f"Question {turn:02}?"})
        (choice,) = processor.choices(Job(Chat(messages, truncates=True)))
        prompt, dropped = (
            text.tokenizer.decode(choice.request.prompt),
            choice.usage.dropped_messages,
        )
        assert "RULES" in prompt and prompt.count("Question") == turn + 1 - dropped // 2
        assert f"Question {dropped // 2:02}" in prompt and len(choice.request.prompt) <= 768
        assert not dropped or len(choice.request.prompt) > 384
        counts.append(dropped)
        messages.append({"role": "assistant", "content": "An answer."})
    assert counts == sorted(counts) and 3 < len(set(counts)) < 12

    messages.append({"role": "user", "content": "x" * 900})
    (choice,) = processor.choices(Job(Chat(messages, truncates=True)))
    assert choice.usage.dropped_messages == 120
    with pytest.raises(RequestError, match="holds 1024"):
        processor.choices(Job(Chat([{"role": "user", "content": "x" * 1100}], truncates=True)))
