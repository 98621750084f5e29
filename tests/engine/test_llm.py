import gc
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.forward import logit_error, reference_logits
from support.tiny_models import load_model, quick_model, random_tokens

import headrace
from headrace import LLM, BudgetError, ContextLengthError, InferenceError, RequestError
from headrace.engine import loading
from headrace.planner import EngineArgs, probe_machine
from headrace.sizes import MIB, parse_size

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return quick_model(tmp_path_factory.mktemp("llm"), "qwen35moe")


@pytest.fixture(scope="module")
def llm(path):
    with LLM(path, device="cpu", threads=1, context=1024, sequences=4) as llm:
        yield llm


def test_logits_match_the_reference_and_greedy_follows_them(llm, path):
    prompt = random_tokens(30)
    reply = llm.generate(prompt, max_tokens=10, ignore_eos=True)
    tokens = prompt + reply.token_ids
    logits = llm.logits(np.array(tokens))
    assert (logits.dtype, logits.shape) == (np.float32, (40, 320))
    assert logit_error(logits, reference_logits(load_model(path), tokens)) < 0.01
    assert logits[29:-1].argmax(axis=1).tolist() == reply.token_ids
    assert (reply.finish_reason, reply.stats.generated_tokens) == ("length", 10)


def test_a_stream_adds_up_to_the_whole_reply(llm):
    options = {"max_tokens": 20, "temperature": 1.0, "seed": 7}
    chunks, whole = list(llm.chat_stream(HELLO, **options)), llm.chat(HELLO, **options)
    assert "".join(chunk.text for chunk in chunks) == whole.text != ""
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids


def test_threads_share_one_model(llm):
    def reply(seed):
        return llm.generate(f"Prompt {seed}", max_tokens=12, temperature=1, seed=seed).token_ids

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, range(8))) == [reply(seed) for seed in range(8)]


def test_mistakes_are_named(llm):
    with pytest.raises(RequestError, match="'temprature' is not an option"):
        llm.generate("Hi", temprature=1)
    with pytest.raises(RequestError, match="empty"):
        llm.generate("")
    with pytest.raises(RequestError, match="stop"):
        llm.generate("Hi", stop=[1])
    with pytest.raises(RequestError, match="chat"):
        llm.generate(HELLO)
    with pytest.raises(ContextLengthError):
        llm.logits([1] * 1025)


def test_closing_or_dropping_a_model_ends_its_thread(path):
    threads = threading.active_count()
    with LLM(path, device="cpu", threads=1, context=64) as closed:
        stream = LLM(path, device="cpu", threads=1, context=64).generate_stream("Hi", max_tokens=9)
        assert stream.result().finish_reason != "cancelled"
        del stream
    gc.collect()
    assert threading.active_count() == threads
    with pytest.raises(InferenceError, match="closed"):
        closed.generate("Hi")


def test_the_cpu_path_imports_nothing_heavy(path):
    program = (
        "import sys, headrace\n"
        "headrace.LLM(sys.argv[1], device='cpu', context=64).generate('Hi', max_tokens=1)\n"
        "print(sorted({'torch', 'starlette', 'huggingface_hub', 'llguidance'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr


def test_every_public_name_exists():
    assert all(getattr(headrace, name).__name__ == name for name in headrace.__all__)


def test_formats_get_room_in_a_budget_or_are_refused(path, monkeypatch):
    without_tests = replace(probe_machine(EngineArgs(device="cpu")), resident=0)
    monkeypatch.setattr(loading, "probe_machine", lambda engine_args: without_tests)
    options = {"device": "cpu", "threads": 1, "context": 64}
    with pytest.raises(BudgetError) as refusal:
        LLM(path, ram="1MiB", **options)
    least = parse_size(re.search(r"use --ram (\S+)", str(refusal.value))[1])
    with LLM(path, ram=least + 20 * MIB, **options) as llm:
        assert llm.chat(HELLO, response_format={"const": 7}).text == "7"
    with LLM(path, ram=least, **options) as llm:
        assert llm.chat(HELLO, max_tokens=1).token_ids
        with pytest.raises(BudgetError, match="format"):
            llm.chat(HELLO, response_format={"const": 7})
