"""The manual's examples run, on a small model, and its tables are complete."""

import inspect
import io
import re
import shlex
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest
import typer
from support.tiny_models import quick_model

import headrace
from headrace.checkpoint.quant_types import QuantType
from headrace.cli.app import COMMANDS, build_app
from headrace.cli.main import main
from headrace.engine import loading
from headrace.frontend.options import ChatOptions
from headrace.models.registry import all_families
from headrace.planner import probe_machine

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
CLI_PAGE = (DOCS / "cli.md").read_text()
PYTHON_PAGE = (DOCS / "python-api.md").read_text()


def examples(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documented")
    return str(quick_model(folder, "granitemoe", max_position_embeddings=512))


@pytest.fixture(autouse=True)
def only_this_models_memory(monkeypatch):
    """A budget covers the whole process, and this one may hold torch and other tests' models."""
    monkeypatch.setattr(loading, "probe_machine", machine_without_tests)


def machine_without_tests(engine_args):
    return replace(probe_machine(engine_args), resident=0)


@pytest.mark.parametrize(("page", "lines"), [("docs/python-api.md", 5), ("README.md", 1)])
def test_python_examples(model, capsys, page, lines):
    program = examples((ROOT / page).read_text(), "python")
    exec(program.replace('"ibm-granite/granite-3.1-1b-a400m-instruct"', repr(model)), {})
    assert capsys.readouterr().out.count("\n") >= lines


@pytest.mark.parametrize("line", examples(CLI_PAGE, "sh").splitlines())
def test_cli_examples(model, line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("The mill stands below the weir.\n")
    command, _, piped = line.partition(" < ")
    if piped:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(piped).read_bytes())))
    with pytest.raises(SystemExit) as ending:
        main([model if word == "MODEL" else word for word in shlex.split(command)[1:]])
    assert ending.value.code == 0
    assert "decode" in capsys.readouterr().err


@pytest.mark.parametrize("page", ["README.md", "docs/troubleshooting.md"])
def test_a_new_users_commands_need_no_gpu(model, page):
    lines = re.findall(r"^headrace ((?:run|plan) .*)", (ROOT / page).read_text(), re.MULTILINE)
    assert len(lines) == 2
    for line in lines:
        command, _, *options = shlex.split(line, comments=True)
        with pytest.raises(SystemExit) as ending:
            main([command, model, *options])
        assert ending.value.code == 0, line


def test_every_command_in_the_manual_parses():
    pages = "".join(page.read_text() for page in (ROOT / "README.md", *DOCS.glob("*.md")))
    lines = re.findall(r"^headrace (.*)", examples(pages, "sh").replace("\\\n", ""), re.MULTILINE)
    commands = typer.main.get_command(build_app(COMMANDS)).commands
    assert len(lines) > 30
    for line in lines:
        name, *words = shlex.split(line.partition(" < ")[0], comments=True)
        parser = commands[name].make_parser(typer.Context(commands[name]))
        _, unused, _ = parser.parse_args(words)  # raises for an unknown option
        assert unused == [], line


def test_the_cli_page_has_every_command_and_option_of_run():
    run = typer.main.get_command(build_app(("run",))).commands["run"]
    flags = {
        flag for parameter in run.params for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    tabled = set(re.findall(r"(?:^\| |`, )`(--[a-z-]+)", CLI_PAGE, re.MULTILINE))
    assert tabled == {flag for flag in flags if flag.startswith("--")}
    assert [name for name in COMMANDS if f"`{name}`" not in CLI_PAGE] == []


def test_the_python_page_has_every_public_name():
    records = (
        headrace.Completion,
        headrace.Chunk,
        headrace.Stats,
        headrace.ToolCall,
        headrace.Logprob,
    )
    names = [
        *headrace.__all__,
        *inspect.signature(headrace.LLM).parameters,
        *(
            name
            for kind in (headrace.LLM, headrace.Stream)
            for name in vars(kind)
            if name[0] != "_"
        ),
        *(field.name for record in records for field in fields(record)),
        *ChatOptions.__annotations__,
    ]
    assert [name for name in names if not re.search(rf"[`.(]{name}\b", PYTHON_PAGE)] == []


def test_the_manual_has_every_architecture_and_encoding():
    page = (DOCS / "models.md").read_text() + (DOCS / "encodings.md").read_text()
    names = [
        name for family in all_families() for name in (*family.gguf_names, *family.model_types)
    ]
    assert [name for name in (*names, *QuantType.__members__) if f"`{name}`" not in page] == []


def test_the_guide_to_extending_quotes_the_source_as_it_is():
    page = (DOCS / "extending.md").read_text()
    assert (
        (ROOT / "src/headrace/models/families/qwen2.py")
        .read_text()
        .endswith(examples(page, "python"))
    )
    paths = re.findall(r"\b(?:src|native|tests|scripts)/[\w./]+", page)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []
