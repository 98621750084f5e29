"""Every format, by round trip: what its template writes is what its parser and grammar expect."""

import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_formats import (
    FORMAT_TEMPLATES,
    generated,
    kit_for,
    parsed,
    read_text,
    summary,
    written,
)
from support.chat_models import TEMPLATES

from headrace.text import OutputFormat, ReplyOptions, Tool
from headrace.text.formats import all_formats

PARAMETERS = {
    "type": "object",
    "properties": {
        "at": {"type": "string"},
        "days": {"type": "array", "items": {"type": "integer"}},
        "how": {"type": "object", "properties": {"fast": {"type": "boolean"}}},
    },
    "required": ["at"],
}
TOOLS = [Tool("look", "Looks.", PARAMETERS), Tool("wait", "Waits.", {"type": "object"})]
CALL = ("look", {"at": ' the "sky",\né {1}', "days": [1, 2], "how": {"fast": True}})
ASKED = [{"role": "user", "content": "Well?"}]

each_format = pytest.mark.parametrize("name", all_formats())
seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def most_calls(kit):
    return [CALL] if kit.chat.format.tools.frame.separator is None else [CALL, ("wait", {})]


@each_format
def test_a_reply_is_read_back_allowed_by_the_grammar_and_kept_in_the_next_prompt(name):
    kit = kit_for(name)
    assert kit.chat.format.name == name
    calls, thought = most_calls(kit), "Hm." * kit.chat.thinks
    prompt, reply, extends = written(kit, TOOLS, calls, thought)
    assert extends
    plan = kit.reply(prompt, ReplyOptions(TOOLS, "required"))
    assert generated(kit, plan, reply) == reply
    assert parsed(plan, reply) == (thought, "", calls)


@each_format
def test_an_answer_in_words_is_content(name):
    kit = kit_for(name)
    prompt, reply, _ = written(kit, TOOLS, [], content="Blue, I think.")
    assert parsed(kit.reply(prompt, ReplyOptions(TOOLS)), reply)[1:] == ("Blue, I think.", [])


@each_format
def test_under_none_the_prompt_is_the_same_and_no_call_is_made(name):
    kit = kit_for(name)
    prompt, reply, _ = written(kit, TOOLS, [CALL])
    plan = kit.reply(prompt, ReplyOptions(TOOLS, "none"))
    said = generated(kit, plan, reply)
    assert said != reply and parsed(plan, said)[2] == []


@each_format
def test_any_history_reaches_the_prompt_whole(name):
    kit = kit_for(name)
    calls = [{"id": f"toolu_{n}", "name": "look", "arguments": {"at": f"place{n}"}} for n in "12"]
    messages = [
        {"role": "system", "content": "Rules."},
        {"role": "tool", "content": "Orphan."},
        *ASKED,
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "Hm.",
            "tool_calls": calls,
        },
        {"role": "tool", "tool_call_id": "toolu_2", "content": "Rain."},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Sun."},
    ]
    text = kit.tokenizer.decode(kit.chat.prompt(messages, TOOLS).token_ids)
    assert re.search(r"Rules.*Orphan.*Looking.*place1.*Sun.*Rain", text, re.DOTALL)
    assert "place2" in text and "Waits." in text
    kit.chat.prompt([*messages, *ASKED, {"role": "assistant", "content": ""}, *ASKED], TOOLS)


@pytest.mark.parametrize("name", ["harmony", "gemma4", "mistral", "glm", "deepseek-v3.1"])
def test_reasoning_has_a_switch_and_a_budget_and_a_format_binds_only_the_answer(name):
    kit = kit_for(name)
    reasoning = kit.chat.format.reasoning
    off = kit.chat.prompt(ASKED, thinking=False)
    assert not off.opens_thinking and off.may_think == (name == "mistral")
    prompt = kit.chat.prompt(ASKED, thinking=True)
    plan = kit.reply(
        prompt, ReplyOptions(output=OutputFormat("choice", ["yes"]), thinking_budget=4)
    )
    script = ("" if prompt.opens_thinking else reasoning.opener) + "0123456789"
    thought, answer, _ = parsed(plan, generated(kit, plan, script))
    assert (thought, answer.strip()) == ("0123", "yes")


@each_format
@pytest.mark.parametrize("thinking", [True, False])
def test_each_step_of_an_agent_leaves_a_snapshot_that_the_next_shares(name, thinking):
    call = {"id": "1", "name": "look", "arguments": {"at": "sky"}}
    step = [
        {"role": "assistant", "reasoning_content": "Hm. " * 20 * thinking, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Blue. " * 20},
    ]
    chat = kit_for(name).chat
    prompt, later = (chat.prompt([*ASKED, *step * n], TOOLS, thinking) for n in (1, 2))
    ids = prompt.token_ids
    shared = [end for end in (*prompt.snapshots, len(ids)) if ids[:end] == later.token_ids[:end]]
    assert len(ids) - max(shared) < 32


TURNS = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "user", "assistant", "tool"]),
        "content": st.sampled_from(["", "Hi"]),
    },
    optional={
        "tool_call_id": st.sampled_from("ab"),
        "reasoning_content": st.just("Hm."),
        "tool_calls": st.lists(
            st.builds(dict, id=st.sampled_from(["", "a", "b"]), name=st.just("look")), max_size=2
        ),
    },
)


@pytest.mark.parametrize("name", ["harmony", "gemma4", "mistral", "llama3", "kimi-k2", "qwen-xml"])
@seeded
@given(st.lists(TURNS, min_size=1, max_size=6))
def test_no_order_of_messages_is_refused_or_loses_a_text(name, messages):
    kit = kit_for(name)
    text = kit.tokenizer.decode(kit.chat.prompt(messages, TOOLS).token_ids)
    assert text.count("Hi") == sum(message["content"] == "Hi" for message in messages)


def test_harmony_goes_on_after_a_message_ends_whatever_the_files_say():
    kit = kit_for("harmony")
    controls = kit.tokenizer.controls
    declared = type(kit)(
        lambda: kit.tokenizer, FORMAT_TEMPLATES["harmony"], declared_stops={controls["<|end|>"]}
    )
    assert declared.stop_ids == {
        controls[f"<|{name}|>"] for name in ("endoftext", "call", "return")
    }


def test_calls_in_an_unknown_form_are_announced_and_come_back_as_text(caplog):
    calls = (
        "{% for m in messages %}{% for c in m.tool_calls %}<|act|>{{ c }}{% endfor %}{% endfor %}"
    )
    kit = kit_for(TEMPLATES["bare"] + calls)
    kit.prepare()
    assert "not supported" in caplog.text
    plan = kit.reply(kit.chat.prompt(ASKED, TOOLS), ReplyOptions(TOOLS))
    assert parsed(plan, kit.tokenizer.encode("<|act|>look()")) == ("", "<|act|>look()", [])


def spelt(name):
    kit = kit_for(name)
    return kit.tokenizer.decode(written(kit, TOOLS, most_calls(kit))[1], True)


@each_format
def test_any_soup_of_markers_parses_the_same_however_it_is_cut(name):
    format, reply = all_formats()[name], spelt(name)
    fragments = {*format.markers, *re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", reply, re.DOTALL)}
    slices = st.builds(lambda a, b: reply[a:b], *[st.integers(0, len(reply))] * 2)
    soups = st.lists(st.sampled_from([*sorted(fragments), "END", "EN", reply]) | slices, max_size=8)
    tools = {tool.name: tool.parameters for tool in TOOLS}

    @seeded
    @given(
        soups,
        st.fixed_dictionaries(
            dict.fromkeys(["thinking", "cut_short", "single_call"], st.booleans())
        ),
    )
    def check(pieces, options):
        text = "".join(pieces)
        whole, *cut = (
            summary(read_text(name, parts, tools, may_think=True, stop=["END"], **options))
            for parts in ([text], pieces, text)
        )
        assert cut == [whole, whole]

    check()


WORDS = st.text(st.sampled_from([*'ab é\n"\\{}[],:<>/', "🙂"]), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=5,
)


@each_format
@settings(seeded, max_examples=10)
@given(WORDS, VALUES)
def test_any_arguments_survive(name, text, value):
    kit, call = kit_for(name), ("look", {"at": text, "days": [value]})
    prompt, reply, _ = written(kit, TOOLS, [call])
    assert json.dumps(parsed(kit.reply(prompt, ReplyOptions(TOOLS)), reply)[2], sort_keys=True) == (
        json.dumps([call], sort_keys=True)
    )


PEER_MODELS = os.environ.get("LLAMA_CPP_MODELS")  # llama.cpp's `models` folder
FAMILIES = "Qwen-|Qwen3.5|granite|meta-llama|[Mm]istral|gpt-oss|-gemma-4|GLM|deepseek|Kimi-K2"


@pytest.mark.skipif(not PEER_MODELS, reason="LLAMA_CPP_MODELS is not set")
def test_the_models_own_templates_are_read_back():
    kits = {
        path.stem: kit_for(path.read_text()) for path in Path(PEER_MODELS).glob("templates/*.jinja")
    }
    read = set()
    for name, kit in kits.items():
        if kit.chat._template.format:
            prompt, reply, _ = written(kit, TOOLS, most_calls(kit), "Hm.")
            assert parsed(kit.reply(prompt, ReplyOptions(TOOLS)), reply)[2] == most_calls(kit), name
            read.add(name)
    assert read >= {name for name in kits if re.search(FAMILIES, name)} > set()
    print(f"{len(read)} of {len(kits)} templates are read back")
