"""`LLM` over a scripted model: streams, batches, tools, formats and the async forms."""

import asyncio
import json
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel
from support.chat_models import xml_call
from support.serving import PATIENCE, wait_for

from headrace import ContextLengthError, InferenceError, RequestError

ASK = [{"role": "user", "content": "Go"}]
TOOL = {"name": "look", "parameters": {"properties": {"at": {"type": "string"}}}}
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def test_reasoning_stop_strings_and_split_characters(scripted_llm):
    llm, _ = scripted_llm("END?</think>né STOP x")
    whole, stopped = llm.chat(ASK), llm.chat(ASK, stop=["END", "STOP"])
    assert (whole.reasoning, whole.text) == ("END?", "né STOP x")
    assert llm.detokenize(np.array(whole.token_ids)) == "END?</think>né STOP x<|im_end|>"
    assert (stopped.reasoning, stopped.text, stopped.finish_reason) == ("END?", "né ", "stop")
    assert stopped.stats.generated_tokens == len(stopped.token_ids) < len(whole.token_ids)
    with pytest.raises(RequestError, match="from 0 to"):
        llm.detokenize([10**6])


def test_leaving_a_stream_cancels_it(scripted_llm):
    llm, engine = scripted_llm("a", sequences=1, delay=0.002)
    for _ in llm.generate_stream("x", **ENDLESS):
        break
    llm.generate("y", max_tokens=1)
    assert engine.status().totals.generated_tokens < 2000


@pytest.mark.parametrize("batch", [False, True])
def test_an_interrupt_while_waiting_cancels(scripted_llm, batch):
    llm, engine = scripted_llm("a", sequences=1, delay=0.01)
    stream = None if batch else llm.generate_stream("x", **ENDLESS)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            llm.generate_batch(["x"] * 9, **ENDLESS) if batch else list(stream)
    finally:
        signal.signal(signal.SIGALRM, previous)
    engine.delay = 0
    llm.generate("y", max_tokens=1)
    assert engine.status().totals.generated_tokens < 2000


def test_two_threads_get_one_result(scripted_llm):
    llm, _ = scripted_llm("abcdef", delay=0.005)
    stream, results = llm.generate_stream("x"), []
    for _ in range(2):
        threading.Thread(target=lambda: results.append(stream.result().text), daemon=True).start()
    wait_for(lambda: len(results) == 2)
    assert results == ["abcdef"] * 2


def test_a_failure_does_not_grow_each_time_it_is_raised(scripted_llm):
    def fail(kind):
        raise InferenceError("the disk has gone")

    def depth(call):
        with pytest.raises(InferenceError) as raised:
            call()
        return len(traceback.extract_tb(raised.value.__traceback__))

    llm, engine = scripted_llm("a")
    engine.backend.before = fail
    stream = llm.generate_stream("x")
    depth(stream.result)
    assert depth(stream.result) == depth(stream.result)
    llm.close()
    assert depth(lambda: llm.generate("x")) == depth(lambda: llm.generate("x"))


def test_any_number_of_streams_may_be_open(scripted_llm):
    llm, engine = scripted_llm(str.upper)
    gate = threading.Event()
    engine.backend.before = lambda kind: gate.wait(PATIENCE)
    streams = [llm.generate_stream(f"q{n:03}") for n in range(300)]
    gate.set()
    assert [stream.result().text for stream in streams] == [f"Q{n:03}" for n in range(300)]


def test_a_batch_comes_back_in_order_and_shares_steps(scripted_llm):
    llm, engine = scripted_llm(lambda prompt: prompt[-3:] * (1 + int(prompt[-1])) + "!x", "bare")
    prompts = [f"{n:03}" for n in range(300)]
    replies = llm.generate_batch(iter(prompts), stop="!")
    assert [reply.text for reply in replies] == [p * (1 + int(p[-1])) for p in prompts]
    assert max(map(len, engine.backend.steps)) == 4
    assert llm.generate_batch([]) == []


def test_a_bad_item_is_named_before_any_of_its_batch_runs(scripted_llm):
    llm, engine = scripted_llm("Yes", "bare", context=64)
    with pytest.raises(ContextLengthError, match="Item 1"):
        llm.chat_batch([ASK, [{"role": "user", "content": "x" * 99}]])
    with pytest.raises(RequestError, match="list of messages"):
        llm.chat_batch(ASK)
    with pytest.raises(RequestError, match="list of prompts"):
        llm.generate_batch("abc")
    assert not engine.requests
    assert [reply.text for reply in llm.chat_batch([ASK, ASK])] == ["Yes", "Yes"]


@pytest.mark.parametrize("tool", [TOOL, {"type": "function", "function": TOOL}])
def test_a_call_and_its_result_extend_the_prompt(scripted_llm, tool):
    script = f"Hm.\n</think>\n\n{xml_call('look', at='sky')}"
    llm, engine = scripted_llm(script)
    reply = llm.chat(ASK, tools=[tool])
    (call,) = reply.tool_calls
    assert (call.name, call.arguments, reply.finish_reason) == ("look", {"at": "sky"}, "tool_calls")
    result = {"role": "tool", "tool_call_id": call.id, "content": "blue"}
    assert not llm.chat([*ASK, reply.message, result], tools=[tool], tool_choice="none").tool_calls
    first, second = (llm.detokenize(request.prompt) for request in engine.requests)
    assert second.startswith(first + script) and "blue" in second


def test_a_named_tool_is_called(scripted_llm):
    llm, _ = scripted_llm("No.")
    tools = [TOOL, {"name": "wait"}]
    reply = llm.chat(ASK, tools=tools, tool_choice="wait", thinking=False)
    assert [call.name for call in reply.tool_calls] == ["wait"]
    with pytest.raises(RequestError, match="parameters"):
        llm.chat(ASK, tools=[{"name": "look", "input_schema": {}}])


class Verdict(BaseModel, extra="forbid"):
    mood: Literal["good"]


@pytest.mark.parametrize(
    "wanted",
    [
        Verdict,
        Verdict.model_json_schema(),
        {"type": "json_schema", "json_schema": {"schema": Verdict.model_json_schema()}},
    ],
)
def test_an_answer_fits_its_format(scripted_llm, wanted):
    llm, _ = scripted_llm("I will not write JSON.", "bare")
    assert json.loads(llm.chat(ASK, response_format=wanted).text) == {"mood": "good"}
    assert llm.generate("x", grammar='root ::= "yes"').text == "yes"


def test_logprobs_cover_the_answer(scripted_llm):
    llm, _ = scripted_llm("Hm</think>xy")
    scores = llm.chat(ASK, logprobs=2).logprobs
    assert [score.token_id for score in scores] == llm.tokenize("xy")
    assert list(scores[0].top.values()) == pytest.approx([scores[0].logprob, -30], abs=1e-3)


def test_an_assistants_message_is_continued_only_on_request(scripted_llm):
    llm, engine = scripted_llm(" yes")
    messages = [*ASK, {"role": "assistant", "content": "Well,"}]
    assert llm.chat(messages, continue_final_message=True).text == " yes"
    llm.chat(messages)
    continued, answered = (llm.detokenize(request.prompt) for request in engine.requests)
    assert continued.endswith("Well,") and "Well,<|im_end|>" in answered


def test_the_async_forms_share_steps_and_are_cancelled_with_their_task(scripted_llm):
    llm, engine = scripted_llm("abcdefgh", "bare", delay=0.01)

    async def scenario():
        replies = await asyncio.gather(llm.chat_async(ASK), llm.generate_async("x"))
        chunks = [chunk.text async for chunk in llm.chat_stream(ASK)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.generate_async("y", **ENDLESS), 0.1)
        return [*(reply.text for reply in replies), "".join(chunks)]

    with ThreadPoolExecutor(1) as thread:  # another test's browser may hold this one's loop
        assert thread.submit(asyncio.run, scenario()).result() == ["abcdefgh"] * 3
    engine.delay = 0
    wait_for(lambda: not engine.status().running)
    assert max(map(len, engine.backend.steps)) == 2
    assert engine.status().totals.generated_tokens < 2000
