import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_models import xml_call

from headrace.frontend.events import Answer
from headrace.text.formats.dialects import Dialect
from headrace.text.formats.reply import TextParser

STRING = {"type": "string"}
TOOLS = {"write": {"type": "object", "properties": {"text": STRING, "count": {"type": "integer"}}}}
CALL = xml_call("write", text="hi")
PARSED = ("write", {"text": "hi"})
JSON_CALL = '{"name": "write", "arguments": {"text": "hi"}}'

seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def run(pieces, cut_short=False, **options):
    parser = TextParser(**{"tools": TOOLS, "dialect": Dialect.XML} | options)
    parts = [part for piece in pieces for part in parser.push(piece)]
    return parts + parser.finish(cut_short)


def summary(parts):
    answer = Answer(parts)
    calls = [(call.name, json.loads(call.arguments)) for call in answer.calls]
    return answer.reasoning, answer.content, calls


def parse(text, **options):
    """The result, which must be the same whole, by characters, and cut at any one place."""
    whole = summary(run([text], **options))
    assert summary(run(text, **options)) == whole
    for cut in range(1, len(text)):
        assert summary(run([text[:cut], text[cut:]], **options)) == whole, cut
    return whole


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Hm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        ("Hm.\n</think>\n\n    indented", ("Hm.", "    indented", [])),
        ("a < b </thin\n</think>\n\nx </think> y", ("a < b </thin", "x </think> y", [])),
        (f"Hm.\n</think>\n\nOn it.\n\n{CALL}\n{CALL}\n", ("Hm.", "On it.", [PARSED, PARSED])),
        # A call made while thinking counts only if nothing follows it.
        (f"Hm.\n{CALL}", ("Hm.", "", [PARSED])),
        (f"Hm.\n{CALL}\n{CALL}\n</think>\n\n", ("Hm.", "", [PARSED, PARSED])),
        (f"Try {CALL}\n</think>\n\nNo need.", (f"Try {CALL}", "No need.", [])),
        (f"Try {CALL} or not", (f"Try {CALL} or not", "", [])),
        (f"Try {CALL} no, {CALL}", (f"Try {CALL} no,", "", [PARSED])),
        (f"Use <tool_call> tags.</think>{CALL}", ("Use <tool_call> tags.", "", [PARSED])),
        (
            f"<tool_call><function=write><parameter=text>\ndraft</think>\n\n{CALL}",
            ("<tool_call><function=write><parameter=text>\ndraft", "", [PARSED]),
        ),
    ],
)
def test_reasoning_and_calls(text, expected):
    assert parse(text, opens_thinking=True) == expected


def test_a_model_may_open_its_own_reasoning_but_only_at_the_start():
    assert parse("\n<think>\nHm\n</think>\n\nYes", may_think=True) == ("Hm", "Yes", [])
    assert parse(" Use <think>.", may_think=True) == ("", " Use <think>.", [])


@pytest.mark.parametrize(
    ("dialect", "text", "calls"),
    [
        ("xml", "<function=write>\n<parameter=text>\nhi\n</parameter>\n</function>", 1),
        ("xml", "<tool_call><function=write><parameter=text>hi</parameter></function>", 1),
        ("xml", CALL.replace("</parameter>\n", ""), 1),
        ("xml", CALL.replace("</function>\n", ""), 1),
        ("xml", f"<tool_call>{JSON_CALL}</tool_call>", 1),
        ("json", f"<tool_call>\n{JSON_CALL}\n</tool_call>\n<tool_call>\n{JSON_CALL}", 2),
        ("json", '<tool_call>{"arguments":{"text":"hi"},"id":7,"name":"write"}</tool_call>', 1),
        ("json", r'<tool_call>{"name":"write","arguments":"{\"text\":\"hi\"}"}</tool_call>', 1),
        ("granite", f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]", 2),
        ("granite", f"<|tool_call|>{JSON_CALL}", 1),
        ("granite", f"<tool_call>[{JSON_CALL}]", 1),
        ("granite", f"[\n  {JSON_CALL}\n]", 1),
    ],
)
def test_each_dialect_and_its_usual_slips(dialect, text, calls):
    assert parse(text, dialect=Dialect(dialect)) == ("", "", [PARSED] * calls)


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("xml", "Write <tool_call> first.\n"),
        ("xml", "<tool_call>\n<function=write>\nnonsense\n</function>\n</tool_call>"),
        ("xml", "<function=unknown>\n</function>"),
        ("xml", "<tool_call>\n<function=write>\n<parameter=text>\nnever closed"),
        ("json", '<tool_call>{"name": "write", "arguments": {"text": }}</tool_call>'),
        ("json", '<tool_call>{"name": "write", "arguments": {"count": NaN}}</tool_call>'),
        ("json", '<tool_call>{"name": "write", "arguments": [1]}</tool_call>'),
        ("granite", "[1, 2, 3] are numbers"),
        ("granite", '[{"name": "Ada"}]'),
    ],
)
def test_what_is_not_a_call_comes_back_as_text(dialect, text):
    assert parse(text, dialect=Dialect(dialect)) == ("", text, [])


@pytest.mark.parametrize(
    "value",
    [
        "    indented\n",
        "\n\n",
        "",
        'é "q" \\ \t\r\n',
        "a\n</parameter>\nb",
        "x</parameter>",
        CALL[:20],
    ],
)
def test_string_arguments_are_byte_exact(value):
    assert parse(xml_call("write", text=value))[2] == [("write", {"text": value})]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (
            {"anyOf": [{"enum": ["open"]}, STRING | {"const": "completed"}]},
            "completed",
            "completed",
        ),
        ({"enum": ["completed"]}, '"completed"', "completed"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", 5),
        ({"type": ["integer", "null"]}, "None", None),
        (STRING, "123", "123"),
        (STRING, "null", "null"),
        (STRING, '"quoted"', '"quoted"'),
        ({"$ref": "#/$defs/Numbers"}, "[1,2]", [1, 2]),
        ({"$ref": "#/$defs/Loop"}, "007", "007"),
        ({"oneOf": [STRING, {"type": "null"}]}, "123", "123"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "5.0", 5),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "object"}, "{'on': True}", {"on": True}),
        ({"type": "integer"}, "many", "many"),
        ({}, "[1]", [1]),
    ],
)
def test_xml_values_take_their_type_from_the_schema(schema, text, expected):
    loop = {"anyOf": [{"$ref": "#/$defs/Loop"}, STRING]}
    root = {"properties": {"v": schema}, "$defs": {"Numbers": {"type": "array"}, "Loop": loop}}
    ((_, arguments),) = parse(xml_call("f", v=text), tools={"f": root})[2]
    assert repr(arguments["v"]) == repr(expected)


@pytest.mark.parametrize(
    ("dialect", "call"),
    [
        ("xml", CALL),
        ("json", f"<tool_call>\n{JSON_CALL}\n</tool_call>"),
        ("granite", f"<|tool_call|>[{JSON_CALL}]"),
    ],
)
def test_a_call_cut_anywhere_by_the_limit_is_whole_or_absent(dialect, call):
    results = [
        summary(run(["Sure.\n" + call[:cut]], cut_short=True, dialect=Dialect(dialect)))
        for cut in range(call.index(">") + 1, len(call) + 1)
    ]
    assert {content.strip() for _, content, _ in results} == {"Sure."}
    assert all(calls in ([], [PARSED]) for *_, calls in results)
    assert (results[0][2], results[-1][2]) == ([], [PARSED])


def test_stop_strings_see_only_content():
    text = f"END\n</think>\n\n{xml_call('write', text='END')}42 END x"
    calls = [("write", {"text": "END"})]
    assert parse(text, opens_thinking=True, stop=["END"]) == ("END", "42 ", calls)
    assert parse("END</think>42 END x", opens_thinking=True, stop=["END"]) == ("END", "42 ", [])
    assert parse("42 EN", stop=["END"]) == ("", "42 EN", [])
    assert parse("abcd", stop=["abcd", "bc"], tools=None) == ("", "a", [])


def test_single_call_ends_the_reply_after_the_first():
    assert parse(f"{CALL}\n{CALL}", single_call=True) == ("", "", [PARSED])


FRAGMENTS = st.sampled_from(
    [
        *(
            "<think>",
            "</think>",
            "<tool_call>",
            "</tool_call>",
            "<|tool_call|>",
            "<function=write>",
        ),
        *("</function>", "<parameter=text>", "<parameter=count>", "</parameter>", "\n", " ", "<"),
        *('{"name":', '"write"', '"arguments":', "END", "EN", "é", "1", CALL, JSON_CALL),
        *'{}[],"\\',
    ]
)


@seeded
@given(st.lists(FRAGMENTS, max_size=25), st.sampled_from(Dialect), st.booleans(), st.booleans())
def test_any_soup_of_tags_parses_the_same_however_it_is_cut(pieces, dialect, thinking, cut_short):
    options = {"dialect": dialect, "cut_short": cut_short, "stop": ["END"]}
    options |= {"opens_thinking": thinking, "may_think": True}
    text = "".join(pieces)
    assert summary(run(pieces, **options)) == summary(run([text], **options))
    assert summary(run(text, **options)) == summary(run([text], **options))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | FRAGMENTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FRAGMENTS, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(JSON_VALUES, st.text(max_size=20))
def test_any_arguments_survive_each_dialect(value, text):
    arguments = {"text": text, "count": [value]}
    call = json.dumps({"name": "write", "arguments": arguments})
    replies = {
        Dialect.JSON: f"<tool_call>\n{call}\n</tool_call>",
        Dialect.GRANITE: f"<|tool_call|>[{call}]",
        Dialect.XML: xml_call("write", text=text, count=json.dumps([value])),
    }
    for dialect, reply in replies.items():
        assert summary(run(reply, dialect=dialect)) == ("", "", [("write", arguments)])
