"""The scripted model tries to say one thing; the grammar must make it say another."""

import json
import re

import pytest
from support.chat_models import xml_call
from support.serving import scripted_server

PARAMETERS = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["c", "f"]},
        "days": {"$ref": "#/$defs/Days"},
        "city": {"type": "string", "maxLength": 8},
    },
    "required": ["unit", "days"],
    "additionalProperties": False,
    "$defs": {"Days": {"type": "integer", "minimum": 1, "maximum": 5}},
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
GOOD = {"unit": "f", "days": 3, "city": " Oslo\n"}


def written(dialect, name, arguments):
    call = json.dumps({"name": name, "arguments": arguments})
    if dialect == "xml":
        return xml_call(name, **arguments)
    return f"<tool_call>\n{call}\n</tool_call>" if dialect == "json" else f"<|tool_call|>[{call}]"


@pytest.fixture(scope="module", params=["xml", "json", "granite"])
def speaker(request):
    with scripted_server(request.param) as server:
        server.dialect = request.param
        yield server


def answer(server, script, **body):
    server.say(script)
    response = server.chat(**{"enable_thinking": False, "temperature": 0} | body)
    assert response.status_code == 200, response.text
    message = response.json()["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["content"], [(call["name"], json.loads(call["arguments"])) for call in calls]


def assert_valid_weather(calls):
    ((name, arguments),) = calls
    assert name == "weather" and arguments["unit"] in "cf" and arguments["days"] in range(1, 6)


def test_required_lets_a_valid_call_through_unchanged(speaker):
    script = written(speaker.dialect, "weather", GOOD)
    result = answer(speaker, script, tools=[CLOCK, WEATHER], tool_choice="required")
    assert result == (None, [("weather", GOOD)])


def test_a_named_tool_is_called_whatever_the_model_wanted(speaker):
    named = {"type": "function", "function": {"name": "weather"}}
    for script in ("No thanks.", written(speaker.dialect, "clock", {})):
        content, calls = answer(speaker, script, tools=[CLOCK, WEATHER], tool_choice=named)
        assert content is None
        assert_valid_weather(calls)


def test_none_allows_no_call(speaker):
    script = written(speaker.dialect, "clock", {})
    content, calls = answer(speaker, script, tools=[CLOCK], tool_choice="none")
    assert calls == [] and not re.search(r"<\|?tool_call", content)


def test_a_strict_tool_is_voluntary_but_its_arguments_are_not(speaker):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    assert answer(speaker, "No thanks.", tools=[strict]) == ("No thanks.", [])
    script = "Sure." + written(speaker.dialect, "weather", {"unit": "k", "days": 9})
    content, calls = answer(speaker, script, tools=[strict])
    assert content == "Sure."
    assert_valid_weather(calls)


def test_with_a_format_and_tools_the_model_may_give_either(speaker):
    body = {"tools": [WEATHER], "response_format": {"type": "json_object"}}
    assert answer(speaker, '{"a": [1, 2]}', **body) == ('{"a": [1, 2]}', [])
    script = written(speaker.dialect, "weather", GOOD)
    assert answer(speaker, script, **body) == (None, [("weather", GOOD)])


@pytest.mark.parametrize("speaker", ["json"], indirect=True)
def test_a_model_that_opens_its_own_reasoning_may_do_so_under_a_grammar(speaker):
    script = "<think>\nHm\n</think>\n\n12"
    assert answer(speaker, script, regex=r"\d+", enable_thinking=True) == ("12", [])


@pytest.mark.parametrize(
    ("field", "pattern"),
    [
        ({"regex": "[a-c]{3}/\n\\d{5}[\\d.]{5}"}, "[a-c]{3}/\n[0-9]{5}[0-9.]{5}"),
        ({"grammar": 'start: "yes" | "no"'}, "yes|no"),
        ({"grammar": 'root ::= "(" [0-9] ")"'}, r"\(\d\)"),
        ({"guided_choice": ["red", "grün"]}, "red|grün"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
    ],
)
def test_regexes_and_grammars_bind_chat_and_raw_completions(server, field, pattern):
    assert re.fullmatch(pattern, answer(server, "Anything else", **field)[0])
    raw = server.post("/v1/completions", prompt="Go", **field).json()["choices"][0]
    assert re.fullmatch(pattern, raw["text"]) and raw["finish_reason"] == "stop"


def test_a_tool_whose_schema_cannot_be_enforced_is_refused_only_if_strict(server):
    parameters = {"properties": {"ids": {"type": "array", "uniqueItems": True, "$ref": "#/no"}}}
    tool = {"function": {"name": "pick", "parameters": parameters}}
    script = xml_call("pick", ids="[1]")
    assert answer(server, script, tools=[tool], tool_choice="required")[1] == [
        ("pick", {"ids": [1]})
    ]
    tool["function"]["strict"] = True
    assert "cannot be enforced" in server.chat(tools=[tool]).json()["error"]["message"]


def chain_of_references(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def chain_of_rules(length, name):
    rules = "".join(f'{name}{i}: "a" {name}{i + 1}\n' for i in range(length))
    return f'start: {name}0\n{rules}{name}{length}: "b"'


@pytest.mark.parametrize(
    "field",
    [
        {"regex": "("},
        {"regex": "(" * 20_000 + "a" + ")" * 20_000},
        {"grammar": "start: missing"},
        {"grammar": "root ::= ("},
        {"grammar": "start: " + "(" * 20_000 + '"a"' + ")" * 20_000},
        {"grammar": chain_of_rules(20_000, "T")},
        {"grammar": chain_of_rules(5_000, "r")},
        {"json_schema": {"type": "no-such-type"}},
        {"json_schema": {"$ref": "#/$defs/missing"}},
        {"json_schema": chain_of_references(5_000)},
        {"json_schema": {"type": "object"}, "regex": "a"},
        {"guided_choice": []},
    ],
    ids=lambda field: str(field)[:40],
)
def test_a_broken_or_bottomless_grammar_is_a_400(server, field):
    assert server.chat(max_tokens=4, **field).status_code == 400
