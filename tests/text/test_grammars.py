"""Schemas hold in every spelling of a call, or are refused by name."""

import json
import os
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_formats import generated, kit_for, parsed, written
from support.chat_models import small_kit, xml_call

from headrace.errors import RequestError
from headrace.text import ChatPrompt, OutputFormat, ReplyOptions, Tool
from headrace.text.formats import all_formats
from headrace.text.grammar import trial
from headrace.text.grammar.relaxing import Relaxed, names_and_types
from headrace.text.parsers.values import typed_values

ASKED = [{"role": "user", "content": "Well?"}]
STRING = {"type": "string"}


def strict(name, **properties):
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    return Tool(name, "", schema, strict=True)


def plan_for(name, thinking=False, **options):
    kit = kit_for(name)
    prompt = kit.chat.prompt(ASKED, options.get("tools", ()), thinking)
    return kit, kit.reply(prompt, ReplyOptions(**options))


READ = [strict("read", n={"type": "integer"}, why=STRING), Tool("delete", "", {})]


def test_a_call_obeys_strict_wherever_it_begins():
    kit, plan = plan_for("qwen-xml", True, tools=READ)

    def calls(script):
        return parsed(plan, generated(kit, plan, script))[2]

    bad, good = xml_call("read", n="abc", why=""), xml_call("read", why="\x7f", n=5)
    assert calls(f"Hm.{bad}") == []
    assert calls(f"Hm.{good}") == [("read", {"n": 5, "why": "\x7f"})]
    unopened = "</think>" + bad.removeprefix("<tool_call>\n")
    assert parsed(plan, kit.tokenizer.encode(unopened))[2] == []
    bound = kit.tokenizer.decode(generated(kit, plan, unopened, most=60))
    assert re.match(r"<function=read>\n<parameter=n>\n-?\d", bound)


def test_a_call_obeys_allowed_tools_wherever_it_begins():
    tools = [Tool("read", "", {}), Tool("delete", "", {})]
    kit, plan = plan_for("qwen-xml", True, tools=tools, callable_tools=frozenset(["read"]))
    for script in (
        xml_call("delete"),
        "</think>" + xml_call("delete"),
        "</think><function=delete>",
    ):
        assert "delete" not in dict(parsed(plan, generated(kit, plan, script))[2])


KEYWORDS = strict(
    "f",
    code=STRING | {"pattern": "^[0-9]{3}$"},
    day=STRING | {"format": "date"},
    inner={
        "type": "object",
        "properties": {"z": {"enum": ["on", 1]}, "a": {"$ref": "#/$defs/Short"}},
        "required": ["z", "a"],
        "additionalProperties": False,
    },
    list={"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 5}, "maxItems": 2},
    rate={"type": "number", "minimum": 0, "maximum": 1},
    short={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Short"}]},
)
KEYWORDS.parameters["$defs"] = {"Short": STRING | {"maxLength": 3}}


@pytest.mark.parametrize("name", ["qwen-xml", "glm", "gemma4", "deepseek-v4", "llama3", "harmony"])
def test_each_keyword_of_a_strict_schema_binds_a_voluntary_call(name):
    kit = kit_for(name)
    wrong = {
        "code": "abc",
        "day": "soon",
        "inner": {},
        "list": [9, 9, 9],
        "rate": 7,
        "short": "a" * 8,
    }
    prompt, script, _ = written(kit, [KEYWORDS], [("f", wrong)], "Hm.")
    plan = kit.reply(prompt, ReplyOptions([KEYWORDS], parallel_calls=False))
    for seed in range(3):
        ((_, got),) = parsed(plan, generated(kit, plan, script, seed))[2]
        assert re.fullmatch(r"\d{3} \d{4}-\d\d-\d\d", f"{got['code']} {got['day']}")
        assert got["inner"]["z"] in ("on", 1) and len(got["inner"]["a"]) <= 3
        assert len(got["list"]) <= 2 and set(got["list"]) <= {1, 2, 3, 4, 5}
        assert 0 <= got["rate"] <= 1 and len(got["short"] or "") <= 3


@pytest.mark.parametrize(
    ("format", "value"),
    [
        *[("date", "2024-02-29"), ("time", "23:59:01.5+01:00"), ("email", "a.b@example.org")],
        *[
            ("date-time", "2031-04-05T06:07:08Z"),
            ("hostname", "a-b.example"),
            ("ipv4", "10.0.2.255"),
        ],
        *[("uri", "https://example.org/a%20b?c=1#d"), ("uuid", "0123abcd" + "-0a0a" * 4 + "0" * 8)],
    ],
)
def test_a_raw_string_may_have_a_format(format, value):
    tool = strict("f", v=STRING | {"format": format}, rate={"type": "number", "minimum": 0})
    kit, plan = plan_for("qwen-xml", tools=[tool])
    reply = generated(kit, plan, xml_call("f", v=value, rate="0.00001"))
    assert parsed(plan, reply)[2] == [("f", {"v": value, "rate": 1e-5})]


LOOK_AHEAD = STRING | {"pattern": "^(?!x)[a-z]{2}$", "maxLength": 2}
OVERLAP = {"oneOf": [{"type": "integer"}, {"type": "number"}]}


@pytest.mark.parametrize(
    ("schema", "named"),
    [(LOOK_AHEAD, "pattern of v"), (OVERLAP, "oneOf of v"), ({"not": STRING}, "not of v")],
)
def test_what_cannot_be_enforced_is_refused_by_name_only_if_strict(schema, named, caplog):
    tool = strict("f", v=schema)
    output = {"type": "object", **tool.parameters}
    for options in ({"tools": [tool]}, {"output": OutputFormat("json_schema", output)}):
        with pytest.raises(RequestError, match=named):
            plan_for("qwen-xml", **options)
    kit, plan = plan_for("qwen-xml", output=OutputFormat("json_schema", output, strict=False))
    assert named in caplog.text
    assert kit.tokenizer.decode(generated(kit, plan, "No.")).startswith('{"v":')


def test_a_loose_tool_keeps_the_rest_of_its_schema():
    tool = Tool("f", "", strict("f", v=LOOK_AHEAD).parameters)
    kit, plan = plan_for("hermes", tools=[tool], tool_choice="required", parallel_calls=False)
    script = '<tool_call>\n{"name": "f", "arguments": {"v": "abcdef'
    assert parsed(plan, generated(kit, plan, script))[2] == [("f", {"v": "ab"})]


def test_a_format_that_raw_strings_lack_is_refused_by_name():
    with pytest.raises(RequestError, match="'ipv6' of 'v'"):
        plan_for("qwen-xml", tools=[strict("f", v=STRING | {"format": "ipv6"})])


def test_wide_schemas_and_long_lists_of_choices_work():
    wide = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(501)}}
    cases = {
        json.dumps({"p7": None, "p500": None}): OutputFormat("json_schema", wide),
        "word2000": OutputFormat("choice", [f"word{n}" for n in range(2001)]),
    }
    for text, output in cases.items():
        kit, plan = plan_for("qwen-xml", output=output)
        assert kit.tokenizer.decode(generated(kit, plan, text)) == text


def test_a_short_grammar_that_takes_much_memory_is_refused_before_it_is_compiled_here():
    kit = small_kit()
    kit.grammar_bytes = 16 * 2**20
    costly = OutputFormat("regex", "(((a{100}){100}){100}){100}")
    with pytest.raises(RequestError, match="too large"):
        kit.reply(ChatPrompt([1]), ReplyOptions(output=costly))
    assert kit.reply(ChatPrompt([1]), ReplyOptions(tools=[KEYWORDS])).constraint()


def test_a_fork_leaves_its_constraint_as_it_was():
    kit = kit_for("hermes")
    plan = kit.reply(ChatPrompt([1]), ReplyOptions(output=OutputFormat("regex", "[ab][cd]")))
    constraint = plan.constraint()
    before, fork = constraint.allowed().copy(), constraint.fork()
    fork.advance(*kit.tokenizer.encode("a"))
    assert (constraint.allowed() == before).all() and (fork.allowed() != before).any()


def test_an_interrupt_from_the_terminal_does_not_reach_a_trial(monkeypatch):
    groups = []

    class Watched(trial.subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            groups.append(os.getpgid(self.pid))

    monkeypatch.setattr(trial.subprocess, "Popen", Watched)
    assert trial.survives('start: "a"', 2**24) and groups[0] != os.getpgrp()


SCHEMA_KEYS = st.sampled_from(
    [
        *("type", "properties", "required", "items", "enum", "const", "anyOf", "allOf", "oneOf"),
        *(
            "$ref",
            "$defs",
            "additionalProperties",
            "pattern",
            "format",
            "maxLength",
            "minItems",
            "v",
        ),
    ]
)
JUNK = st.recursive(
    st.sampled_from(
        [None, True, False, 2, -1.5, "string", "object", "array", "#", "#/$defs/v", "("]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(SCHEMA_KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(SCHEMA_KEYS, JUNK, max_size=3), st.booleans())
def test_no_schema_raises_anything_but_a_refusal(junk, inside):
    tool = Tool("f", "", {"properties": {"v": junk}} if inside else junk)
    json.loads(typed_values({"v": "[1]"}, tool.parameters)["v"])
    for one in (tool, names_and_types(tool), Tool("f", "", Relaxed(tool.parameters).schema)):
        for name in ("qwen-xml", "gemma4"):
            with suppress(RequestError):
                assert all_formats()[name].tools.rules([one], single=False)
