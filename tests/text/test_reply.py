import pytest
from support.chat_formats import read_text, summary
from support.chat_models import xml_call

STRING = {"type": "string"}
TOOLS = {"write": {"type": "object", "properties": {"text": STRING, "count": {"type": "integer"}}}}
CALL = xml_call("write", text="hi")
PARSED = ("write", {"text": "hi"})
JSON_CALL = '{"name": "write", "arguments": {"text": "hi"}}'
GLM_KEY = "<arg_key>text</arg_key>"
HARMONY_CALL = 'to=functions.write <|constrain|>json<|message|>{"text":"hi"}'


def run(pieces, format="qwen-xml", tools=TOOLS, **options):
    return read_text(format, pieces, tools, **options)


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
    assert parse(text, thinking=True) == expected


def test_a_model_may_open_its_own_reasoning_but_only_at_the_start():
    assert parse("\n<think>\nHm\n</think>\n\nYes", may_think=True) == ("Hm", "Yes", [])
    assert parse(" Use <think>.", may_think=True) == ("", " Use <think>.", [])


@pytest.mark.parametrize(
    ("format", "text", "calls"),
    [
        ("qwen-xml", "<function=write>\n<parameter=text>\nhi\n</parameter>\n</function>", 1),
        ("qwen-xml", "<tool_call><function=write><parameter=text>hi</parameter></function>", 1),
        ("qwen-xml", CALL.replace("</parameter>\n", ""), 1),
        ("qwen-xml", CALL.replace("</function>\n", ""), 1),
        ("qwen-xml", f"<tool_call>{JSON_CALL}</tool_call>", 1),
        ("hermes", f"<tool_call>\n{JSON_CALL}\n</tool_call>\n<tool_call>\n{JSON_CALL}", 2),
        ("hermes", '<tool_call>{"arguments":{"text":"hi"},"id":7,"name":"write"}</tool_call>', 1),
        ("hermes", r'<tool_call>{"name":"write","arguments":"{\"text\":\"hi\"}"}</tool_call>', 1),
        ("granite", f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]", 2),
        ("granite", f"<|tool_call|>{JSON_CALL}", 1),
        ("granite", f"<tool_call>[{JSON_CALL}]", 1),
        ("llama3", '{"name": "write", "parameters": {"text": "hi"}}', 1),
        ("llama3", f'<|python_tag|>{{"type": "function", {JSON_CALL[1:]}', 1),
        ("mistral", '[TOOL_CALLS]write[CALL_ID]a1b2c3d4e[ARGS]{"text": "hi"}' * 2, 2),
        ("mistral", '[TOOL_CALLS]write{"text": "hi"}', 1),
        ("mistral-list", f"[TOOL_CALLS] [{JSON_CALL}]", 1),
        ("glm", f"<tool_call>write\n{GLM_KEY}\n<arg_value>hi</arg_value>\n</tool_call>", 1),
        ("gemma4", '<|tool_call>call:write{ <|"|>text<|"|>: <|"|>hi<|"|> }', 1),
        ("harmony", f"<|channel|>commentary {HARMONY_CALL}", 1),
        ("harmony", f"<|channel|>analysis {HARMONY_CALL}", 1),
        ("granite", f"[\n  {JSON_CALL}\n]", 1),
    ],
)
def test_each_format_and_its_usual_slips(format, text, calls):
    assert parse(text, format=format) == ("", "", [PARSED] * calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("qwen-xml", "Write <tool_call> first.\n"),
        ("qwen-xml", "<tool_call>\n<function=write>\nnonsense\n</function>\n</tool_call>"),
        ("qwen-xml", "<function=unknown>\n</function>"),
        ("qwen-xml", "<tool_call>\n<function=write>\n<parameter=text>\nnever closed"),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"text": }}</tool_call>'),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"count": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "write", "arguments": [1]}</tool_call>'),
        ("granite", "[1, 2, 3] are numbers"),
        ("granite", '[{"name": "Ada"}]'),
        ("llama3", '{"name": "Ada", "parameters": {}} is JSON'),
        ("llama3", f"Like this: {JSON_CALL}"),
        ("llama3", "<|python_tag|>print(1)"),
        ("glm", f"<tool_call>write{GLM_KEY}hi</tool_call>"),
        ("gemma4", "<|tool_call>call:write{text:hi}<tool_call|>"),
        ("harmony", "<|channel|>analysis to=python<|message|>print(1)"),
        ("harmony", "No header"),
    ],
)
def test_what_is_not_a_call_comes_back_as_text(format, text):
    assert parse(text, format=format) == ("", text, [])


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
    ("format", "call"),
    [
        ("qwen-xml", CALL),
        ("hermes", f"<tool_call>\n{JSON_CALL}\n</tool_call>"),
        ("granite", f"<|tool_call|>[{JSON_CALL}]"),
    ],
)
def test_a_call_cut_anywhere_by_the_limit_is_whole_or_absent(format, call):
    results = [
        summary(run(["Sure.\n" + call[:cut]], cut_short=True, format=format))
        for cut in range(call.index(">") + 1, len(call) + 1)
    ]
    assert {content.strip() for _, content, _ in results} == {"Sure."}
    assert all(calls in ([], [PARSED]) for *_, calls in results)
    assert (results[0][2], results[-1][2]) == ([], [PARSED])


def test_a_long_call_that_never_ends_is_only_text():
    text = "<tool_call>\n<function=write>\n<parameter=text>\n" + "x" * 3000
    assert summary(run(text)) == ("", text, [])
    assert run(text, cut_short=True) == []


def test_harmony_sorts_messages_by_their_channels():
    messages = [
        "<|channel|>analysis<|message|>One.",
        "<|channel|>analysis<|message|>Two.",
        "<|channel|>commentary<|message|>First, this.",
        "<|channel|>final <|constrain|>JSON<|message|>Done.",
    ]
    text = "<|end|><|start|>assistant".join(messages)
    assert parse(text, format="harmony") == ("One.\n\nTwo.", "First, this.\n\nDone.", [])
    assert parse("to=day.", format="harmony", continues=True) == ("", "to=day.", [])


def test_stop_strings_see_only_content():
    text = f"END\n</think>\n\n{xml_call('write', text='END')}42 END x"
    calls = [("write", {"text": "END"})]
    assert parse(text, thinking=True, stop=["END"]) == ("END", "42 ", calls)
    assert parse("END</think>42 END x", thinking=True, stop=["END"]) == ("END", "42 ", [])
    assert parse("42 EN", stop=["END"]) == ("", "42 EN", [])
    assert parse("abcd", stop=["abcd", "bc"], tools=None) == ("", "a", [])


def test_single_call_ends_the_reply_after_the_first():
    assert parse(f"{CALL}\n{CALL}", single_call=True) == ("", "", [PARSED])
