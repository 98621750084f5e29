import io
import json
import re
import sys

import pytest
from support.scripted import ScriptedEngine
from support.tiny_models import quick_model

from headrace.cli import run
from headrace.cli.app import COMMANDS
from headrace.cli.options import parse_engine_options
from headrace.engine import loading
from headrace.engine.requests import SamplingParams
from headrace.errors import RequestError

END_OF_TURN = 259


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(quick_model(tmp_path_factory.mktemp("run"), "qwen35moe"))


@pytest.fixture
def scripted(monkeypatch):
    """Takes the place of the weights, and answers "Paris"."""
    with ScriptedEngine(lambda prompt: [*b"Paris", END_OF_TURN], 320, context=256) as engine:
        monkeypatch.setattr(run, "load", lambda *arguments, **options: engine)
        yield engine


def prompts(engine):
    """What the engine was asked, with a bar for each control token."""
    spelled = ([min(token, 256) for token in request.prompt] for request in engine.requests)
    return [bytes(ord("|") if t == 256 else t for t in tokens).decode() for tokens in spelled]


def type_in(monkeypatch, data, terminal=False):
    stdin = io.TextIOWrapper(io.BytesIO(data))
    stdin.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdin", stdin)


def test_the_answer_goes_to_standard_output_and_the_figures_do_not(headrace, model):
    options = "--device", "cpu", "--context", 256, "--max-tokens", 8, "--ignore-eos"
    code, text, notes = headrace("run", model, "Hello", *options)
    assert code == 0
    assert "CPU" in notes.splitlines()[0]
    figures = r"prefill .*/s \| decode 8 tokens .*/s \| experts RAM .*disk .*read .*peak RAM .*iB"
    assert re.fullmatch(figures, notes.splitlines()[-1])
    result = json.loads(headrace("run", model, "Hello", *options, "--json")[1])
    assert result["text"].rstrip("\n") == text.rstrip("\n")
    assert len(result["token_ids"]) == result["stats"]["generated_tokens"] == 8


def test_a_prompt_that_cannot_fit_is_refused_before_the_weights_load(headrace, model, monkeypatch):
    monkeypatch.setattr(loading, "CpuBackend", None)
    code, _, notes = headrace("run", model, "x" * 300, "--device", "cpu", "--context", 256)
    assert code == 1
    assert "the context holds 256" in notes


def test_options_reach_the_request(headrace, model, scripted):
    options = (
        "--temperature 0.5 --top-k 3 --top-p 0.9 --min-p 0.1 --seed 4 --repetition-penalty 1.1 "
        "--presence-penalty 0.2 --frequency-penalty 0.3 --max-tokens 9 --stop x --stop is"
    )
    assert headrace("run", model, "Q", "--system", "S", *options.split())[:2] == (0, "Par\n")
    assert prompts(scripted) == ["|system\nS|\n|user\nQ|\n|assistant\n"]
    (request,) = scripted.requests
    assert request.sampling == SamplingParams(0.5, 3, 0.9, 0.1, 1.1, 0.2, 0.3, {}, 4)
    assert request.max_tokens == 9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(headrace, model, scripted, tmp_path, encoding):
    file = tmp_path / "mes données.txt"
    file.write_text("\n  café\nau lait\n\n", encoding, newline="\r\n")
    assert headrace("run", model, "Sum up.", "--file", file)[:2] == (0, "Paris\n")
    assert prompts(scripted) == ["|user\n  café\nau lait\n\nSum up.|\n|assistant\n"]


def test_piped_input_is_the_prompt(headrace, model, scripted, monkeypatch):
    type_in(monkeypatch, b"The capital is \n")
    assert headrace("run", model, "--raw")[:2] == (0, "Paris\n")
    assert prompts(scripted) == ["The capital is "]


def test_piped_text_and_every_file_go_before_the_prompt(
    headrace, model, scripted, monkeypatch, tmp_path
):
    for name in "ab":
        (tmp_path / name).write_text(f"File {name}\n")
    type_in(monkeypatch, b"Piped\n")
    assert (
        headrace("run", model, "Sum up", "--file", tmp_path / "a", "--file", tmp_path / "b")[0] == 0
    )
    assert prompts(scripted) == ["|user\nPiped\n\nFile a\n\nFile b\n\nSum up|\n|assistant\n"]


def test_an_empty_pipe_is_a_mistake_only_without_other_text(headrace, model, scripted, monkeypatch):
    type_in(monkeypatch, b"\n")
    assert "Standard input is empty" in headrace("run", model)[2]
    assert headrace("run", model, "Q", "--quiet") == (0, "Paris\n", "")


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    ("option", "source"),
    [
        ("--json-schema", '{"const": 42}'),
        ("--grammar", 'root ::= "42"'),
        ("--grammar", 'start: "42"'),
    ],
)
def test_a_script_gets_only_an_answer_of_its_format(
    headrace, model, scripted, tmp_path, option, source, in_file
):
    if in_file:
        (tmp_path / "format").write_text(source + "\n", "utf-8-sig", newline="\r\n")
        source = tmp_path / "format"
    assert headrace("run", model, "Q", option, source, "--quiet") == (0, "42\n", "")


def test_a_formatted_answer_that_is_cut_short_is_an_error(headrace, model, scripted):
    code, _, notes = headrace(
        "run", model, "Q", "--json-schema", '{"const": 42}', "--max-tokens", 1
    )
    assert code == 1 and "cut short" in notes


def test_closed_descriptors(headrace, model, scripted, monkeypatch):
    with monkeypatch.context() as closed:
        closed.setattr(sys, "stdout", None)
        code, _, notes = headrace("run", model, "Q")
    assert code == 1 and notes.count("\n") == 1 and "Standard output is closed" in notes
    monkeypatch.setattr(sys, "stderr", None)
    assert json.loads(headrace("run", model, "Q", "--json")[1])["text"] == "Paris"
    sys.stderr.close()


def test_a_long_chat_drops_its_oldest_turns_and_says_so(headrace, model, scripted, monkeypatch):
    lines = [f"Question {n:02}\n" for n in range(20)]
    type_in(monkeypatch, "".join(lines).encode(), terminal=True)
    code, text, notes = headrace("run", model, "--system", "RULES")
    assert (code, text.count("Paris")) == (0, 20) and 0 < notes.count("are left out") < 10
    last = prompts(scripted)[-1]
    assert "RULES" in last and "Question 18" in last and "Question 00" not in last


def test_a_chat_remembers_resets_and_survives_a_long_message(
    headrace, model, scripted, monkeypatch
):
    type_in(monkeypatch, b"A\n\n" + b"x" * 300 + b"\nB\n/reset\nC\n", terminal=True)
    code, text, notes = headrace("run", model)
    assert (code, text.count("Paris")) == (0, 3)
    assert "the context holds 256" in notes
    assert prompts(scripted)[1:] == [
        "|user\nA|\n|assistant\nParis|\n|user\nB|\n|assistant\n",
        "|user\nC|\n|assistant\n",
    ]


def test_a_reply_cannot_command_the_terminal(headrace, model, scripted, monkeypatch):
    scripted.reply = lambda prompt: [*b"a\x1b[2J\tb", END_OF_TURN]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert headrace("run", model, "Q")[1] == "a[2J\tb\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Q", "--ram", "1MiB"], "--ram"),
        (["Q", "--ram", "lots"], "not a size"),
        (["Q", "--top-p", "2"], "top_p"),
        (["Q", "--top-k", "many"], "--top-k"),
        (["Q", "--contxt", "9"], "--contxt"),
        (["Q", "--raw", "--system", "S"], "--raw"),
        (["Q" * 99, "--context", "64"], "--context"),
        (["Q" * 40_000], "the context holds 4096"),
        ([" "], "empty"),
        (["Q", "--json-schema", "{oops"], "--json-schema"),
        (["Q", "--grammar", "absent.gbnf"], "absent.gbnf"),
        (["Q", "--chat-template", "absent.jinja"], "absent.jinja"),
        (["--file", "no such file"], "no such file"),
        (["--file", sys.executable], sys.executable),
        (["--file", "/dev/zero"], "/dev/zero"),
    ],
)
def test_a_mistake_gets_one_line(headrace, model, arguments, cause):
    code, text, notes = headrace("run", model, "--device", "cpu", *arguments)
    (line,) = [line for line in notes.splitlines() if not line.startswith("Running on")]
    assert (code != 0, text) == (True, "")
    assert line.startswith("headrace: ") and cause in line


def test_help_lists_every_command(headrace):
    code, text, _ = headrace("--help")
    assert code == 0 and all(name in text for name in COMMANDS)


def test_engine_options_can_be_given_as_one_string():
    engine_args = parse_engine_options("--vram '8 GiB' --cpu-share 0 --exact --kv-type q8")
    assert (engine_args.vram, engine_args.cpu_share, engine_args.exact, engine_args.kv_type) == (
        8 << 30,
        0,
        True,
        "q8",
    )
    for line in ("--nonsense", "--vram '8"):
        with pytest.raises(RequestError, match="engine options"):
            parse_engine_options(line)


def test_a_prompt_may_fill_a_context_that_has_grown_beyond_the_usual(headrace, model, monkeypatch):
    monkeypatch.setattr(run, "USUAL_CONTEXT", 16)
    options = "--device", "cpu", "--max-tokens", 1, "--json"
    assert headrace("run", model, "a b " * 20, *options)[0] == 0
    code, _, notes = headrace("run", model, "a b " * 5000, *options)
    assert code == 1 and re.search("4,?096", notes)
