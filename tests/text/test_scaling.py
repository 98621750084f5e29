"""Ten times the text, messages or tools cost about ten times as much, in any script."""

from functools import partial

import pytest
from support.chat_formats import kit_for, parsed, written
from support.scaling import assert_linear

from headrace.text import ReplyOptions, Tool

SCRIPTS = {"csv": "12,345,6.7\n", "chinese": "水車小屋の川", "emoji": "👩‍👩‍👧🙂"}


def long_prompt(kit, unit, count):
    kit.chat.prompt([{"role": "user", "content": unit * 500 * count}])


def many_messages_and_tools(kit, unit, count):
    tools = [Tool(f"f{n}", unit, {"properties": {"at": {"type": "string"}}}) for n in range(count)]
    calls = [{"id": str(n), "name": "f0", "arguments": {"at": unit}} for n in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": unit} for call in calls]
    asked = [{"role": role, "content": unit} for role in ("user", "assistant") * count]
    kit.chat.prompt([*asked, {"role": "assistant", "tool_calls": calls}, *results[::-1]], tools)


def long_reply(kit, unit, count):
    tools, call = [Tool("f", "", {})], ("f", {"at": unit * count})
    prompt, reply, _ = written(kit, tools, [call], unit * count)
    assert parsed(kit.reply(prompt, ReplyOptions(tools, stop=["END"])), reply)[2] == [call]


@pytest.mark.parametrize("work", [long_prompt, many_messages_and_tools, long_reply])
@pytest.mark.parametrize(
    ("name", "script"), [("harmony", "csv"), ("gemma4", "chinese"), ("glm", "emoji")]
)
def test_ten_times_the_input_costs_at_most_twelve_times_as_much(work, name, script):
    assert_linear(partial(work, kit_for(name), SCRIPTS[script]), 4)
