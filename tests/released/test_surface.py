"""What f51e6c3 offered its users is still offered. Additions pass; removals and renames fail.

surface.json lists what that release had. It only ever grows, with a new release.
"""

import inspect
import json
import re
from pathlib import Path

import pytest
from support.serving import serve_command

import headrace as package

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())
# Each has its upgrade step in the changelog.
NEW_DEFAULTS = {"speculate='off'": "speculate='auto'"}
CPU = ["--device", "cpu", "--threads", 1, "--context", 256]
MESSAGES = [{"role": "user", "content": "Hi"}]
SAMPLING = {
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": {65: 1.0},
    "seed": 1,
    "stop": ["never said"],
    "ignore_eos": True,
}
JSON_COMMANDS = {
    "run": ["Hi", "--max-tokens", 3, "--ignore-eos"],
    "plan": [],
    "bench": ["--prompt", 8, "--decode", 2, "--repeats", 2],
    "profile": ["--prompt", 8, "--decode", 2],
}
REQUESTS = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [65]},
    "/v1/models": None,
    "/health": None,
}


def missing(released, present):
    assert released
    return sorted(set(released) - set(present))


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    below = (key_paths(item, f"{prefix}{key}.") for key, item in value.items())
    return {prefix + key for key in value}.union(*below)


def parameters(function):
    """Each with its default, and its position where callers may rely on one."""
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        default = "" if one.default is one.empty else f"={one.default!r}"
        if one.kind is one.KEYWORD_ONLY:
            yield f"{one.name}{default}"
        elif one.kind is not one.VAR_KEYWORD:
            yield f"{position}:{one.name}{default}"


def flags(help_text):
    return re.findall(r"--[a-z][a-z-]*", re.sub(r"\x1b\[[\d;]*m", "", help_text))


def metric_names(server):
    """With the labels' names, and the values of `state`."""
    for line in server.http.get("/metrics").text.splitlines():
        if line.startswith("headrace_"):
            yield re.sub(r'(?<!state)="[^"]*"', "", line.rpartition(" ")[0])


def answer(server, route):
    body = REQUESTS[route]
    # Random weights may end at once or draw tokens with no text, and an empty reply has fewer keys.
    said = {"model": "local", "logit_bias": {65: 100}}
    response = server.post(route, **said, **body) if body else server.http.get(route)
    assert response.status_code == 200, response.text
    return response.json()


def test_the_python_names_are_exported():
    assert not missing(RELEASED["names"], package.__all__)
    assert all(inspect.isclass(getattr(package, name)) for name in RELEASED["names"])
    errors = [getattr(package, name) for name in RELEASED["names"] if name.endswith("Error")]
    assert all(issubclass(error, package.HeadraceError) for error in errors)
    assert issubclass(package.ContextLengthError, package.RequestError)
    assert issubclass(package.RequestError, ValueError)


@pytest.mark.parametrize("method", RELEASED["signatures"])
def test_methods_keep_their_parameters_and_need_no_new_one(method):
    released = [NEW_DEFAULTS.get(each, each) for each in RELEASED["signatures"][method]]
    present = list(parameters(getattr(package.LLM, method)))
    assert not missing(released, present)
    assert all("=" in added for added in set(present) - set(released))


def test_results_keep_their_fields_and_every_option_is_taken(model):
    with package.LLM(model, device="cpu", threads=1, context=256, quiet=True) as llm:
        assert llm.context == 256
        with llm.chat_stream(MESSAGES, max_tokens=3, **SAMPLING) as stream:
            chunk, completion = next(iter(stream)), stream.result()
        assert llm.logits(llm.tokenize("Hi")).dtype == "float32"
    results = {
        "Stream": stream,
        "Chunk": chunk,
        "Completion": completion,
        "Stats": completion.stats,
        "prefill_counters": completion.stats.prefill_counters,
        "decode_counters": completion.stats.decode_counters,
    }
    for name, released in RELEASED["fields"].items():
        assert not missing(released, dir(results[name])), name
    assert completion.finish_reason == "length" and len(completion.token_ids) == 3


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags(headrace, command, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)
    status, output, _ = headrace(*command.split(), "--help")
    assert status == 0 and not missing(RELEASED["flags"][command], flags(output))


@pytest.mark.parametrize("command", JSON_COMMANDS)
def test_json_output_keeps_its_keys(headrace, model, command):
    status, output, _ = headrace(command, model, *JSON_COMMANDS[command], *CPU, "--json")
    assert status == 0 and not missing(RELEASED["json"][command], key_paths(json.loads(output)))


def test_simulate_keeps_its_keys(headrace):
    output = headrace("simulate", HERE / "samples/routing.trace", "--json")[1]
    assert not missing(RELEASED["json"]["simulate"], key_paths(json.loads(output)))


def test_the_server_keeps_its_routes_and_metrics(model, tmp_path):
    with serve_command(tmp_path / "log", model, *CPU) as (_, server):
        for route, released in RELEASED["routes"].items():
            assert not missing(released, key_paths(answer(server, route))), route
        assert server.http.get("/").headers["content-type"].startswith("text/html")
        assert not missing(RELEASED["metrics"], metric_names(server))
