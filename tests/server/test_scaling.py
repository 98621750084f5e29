"""Ten times the turns, tools or reply cost about ten times as much, counted and not timed."""

import json

import pytest
from support.chat_formats import read_text, summary
from support.chat_models import small_kit, xml_call
from support.scaling import assert_linear

from headrace.frontend.job import Chat, Job
from headrace.frontend.processor import Processor
from headrace.server.anthropic import messages
from headrace.server.http.bodies import parse_object, weigh
from headrace.server.openai import chat_completions, responses
from headrace.text import Tool

ASK = {"role": "user", "content": "Read the file. " * 10}
CALL = {"id": "1", "name": "tool0", "arguments": '{"path": "a"}'}
EXCHANGE = [
    ASK,
    {"role": "assistant", "reasoning_content": "Hm. " * 20, "tool_calls": [CALL]},
    {"role": "tool", "content": "a line\n" * 20},
    {"role": "assistant", "content": "Done."},
]
PARAMETERS = {"properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}}


def many_turns(count):
    Processor(small_kit(), 2**20).choices(Job(Chat([*EXCHANGE * count, ASK])))


def many_tools(count):
    tools = [Tool(f"tool{index}", "Reads. " * 20, PARAMETERS) for index in range(count)]
    Processor(small_kit(), 2**20).choices(Job(Chat([ASK], tools, tool_choice="required")))


def long_reply(count):
    words = "some <words> " * 10 * count
    text = f"{words}</think>{words}{xml_call('tool0', path=words)}{xml_call('tool0') * count}"
    pieces = (text[start : start + 4] for start in range(0, len(text), 4))
    parts = read_text("qwen-xml", pieces, {"tool0": PARAMETERS}, thinking=True, stop=["END"])
    assert len(summary(parts)[2]) == count + 1


@pytest.mark.parametrize("work", [many_turns, many_tools, long_reply])
def test_ten_times_the_input_costs_at_most_twelve_times_as_much(work):
    assert_linear(work, 6)


@pytest.mark.parametrize("text", ["Some words. ", "12,345,6.7\n", "水車小屋の川", "🙂👩‍💻"])
@pytest.mark.parametrize("protocol", [chat_completions, responses, messages])
def test_so_does_a_body_in_any_script_whose_old_turns_are_dropped(server, protocol, text):
    def from_bytes_to_choices(count):
        turns = [{"role": role, "content": text * 20} for role in ("user", "assistant")] * count
        field = "input" if protocol is responses else "messages"
        body = bytearray(json.dumps({field: [*turns, ASK], "truncation": "auto"}).encode())
        weigh(body, 2**30)
        job, _ = protocol.translate(
            protocol.Body.model_validate(parse_object(body)), server.service
        )
        assert Processor(server.text, 1024).choices(job)[0].usage.dropped_messages

    assert_linear(from_bytes_to_choices, 6)
