"""The file of `serve --config`."""

import json
import re
from pathlib import Path

import pytest
from support.tiny_models import quick_model

from headrace.cli.main import main
from headrace.cli.serve_config import read_config
from headrace.errors import RequestError
from headrace.planner import EngineArgs
from headrace.server.launch import ModelArgs
from headrace.server.settings import Settings
from headrace.sizes import GIB

PAGE = (Path(__file__).parents[2] / "docs/several-models.md").read_text()
DOCUMENTED = re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1]
DEFAULTS = ModelArgs(
    "", EngineArgs(ram=32 * GIB, vram=8 * GIB, exact=True), Settings(sampling={"top_k": 5})
)


def read(folder, text, encoding="utf-8"):
    (folder / "models.toml").write_bytes(text.encode(encoding))
    return read_config(folder / "models.toml", DEFAULTS, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_models_own_options_take_the_place_of_the_command_lines(tmp_path, encoding):
    (tmp_path / "small.gguf").touch()
    text = DOCUMENTED.replace("\n", "\r\n") + "exact = false\r\nmax-sequences = 2"
    coder, small = read(tmp_path, text, encoding)
    assert (coder.name, coder.model) == ("coder", "unsloth/Qwen3.6-35B-A3B-GGUF:UD-Q4_K_XL")
    assert coder.engine_args == EngineArgs(ram=24 * GIB, vram=8 * GIB, exact=True, context=131072)
    assert coder.settings.sampling == {"top_k": 5, "temperature": 0.6, "top_p": 0.95}
    assert (coder.idle_seconds, coder.settings.thinking) == (float("inf"), False)
    assert small.model == str(tmp_path / "small.gguf")
    assert small.engine_args == EngineArgs("cpu", ram=32 * GIB, context=8192, sequences=2)


def test_every_relative_path_starts_at_the_files_folder(tmp_path):
    for name in "model", "lora":
        (tmp_path / name).touch()
    keys = "model", "lora", "chat_template", "prompt_cache"
    (args,) = read(tmp_path, "[[models]]\n" + "".join(f"{key} = '{key}'\n" for key in keys))
    paths = args.model, args.engine_args.lora, args.chat_template, args.engine_args.prompt_cache
    assert list(map(Path, paths)) == [tmp_path / key for key in keys]


@pytest.mark.parametrize("typed", ["32768", "'32k'", "'32 K'", "'32,768'", "'32 768'"])
def test_a_context_is_read_as_people_write_it(tmp_path, typed):
    (args,) = read(tmp_path, f"[[models]]\nmodel = 'a'\ncontext = {typed}")
    assert args.engine_args.context == 32768


def test_a_model_gets_the_budget_of_the_gpus_that_it_names(tmp_path):
    def engine_args(options):
        (tmp_path / "models.toml").write_text(f"[[models]]\nmodel = 'a'\n{options}")
        return read_config(tmp_path / "models.toml", defaults, None)[0].engine_args

    defaults = ModelArgs("", EngineArgs("cuda:0,cuda:1", vram=(8 * GIB, 16 * GIB)), Settings())
    assert engine_args("device = 'cuda:1'").vrams == (16 * GIB,)
    assert engine_args("device = ['cuda:1', 'cuda:0']").vrams == (16 * GIB, 8 * GIB)
    assert engine_args("vram = ['4GiB', '12GiB']").vrams == (4 * GIB, 12 * GIB)
    with pytest.raises(RequestError, match="more than all models' --vram 8GiB"):
        engine_args("vram = '12GiB'")
    with pytest.raises(RequestError, match="no size for its cuda:2"):
        engine_args("device = 'cuda:2'")


def test_plan_reads_the_file_as_serve_does(tmp_path, capsys):
    model, file = quick_model(tmp_path, "llama"), tmp_path / "models.toml"
    entry = f"[[models]]\nmodel = '{model.name}'\n"
    file.write_text(f"{entry}name = 'a'\nram = '1MiB'\n{entry}name = 'b'\ncontext = 300\n")
    with pytest.raises(SystemExit, match="1"):
        main(["plan", "--config", str(file), "--ram=9GiB", "--elsewhere", "--json"])
    output, errors = capsys.readouterr()
    a, b = map(json.loads, output.splitlines())
    assert (a["name"], a["fits"]) == ("a", False) and "Cannot serve a. The model does not" in errors
    assert (b["context"], b["sequences"], b["ram"]["budget"]) == (300, 4, 9 * GIB)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "has version 2"),
        ("[models.a]\nmodel = 'a'", "[[models]]"),
        ("port = 1\n[[models]]\nmodel = 'a'", "'port' outside"),
        ("[[models]]\nmodel = \u201ca\u201d", "line 2"),
        ("[[models]]\nmodel = 'a'\n[[models]]\nname = 'b'", "model 2: model: Field required"),
        ("[[models]]\nmodel = 'a'\nctx_size = 1", "no option 'ctx_size'"),
        ("[[models]]\nmodel = 'a'\ncontext = false", "--context"),
        ("[[models]]\nmodel = 'a'\ncontext = 32.768", "such as 32768"),
        ("[[models]]\nmodel = 'a'\ncontext = 0", "such as 32768"),
        ("[[models]]\nmodel = 'a'\nram = '33GiB'", "--ram 32GiB"),
        ("[[models]]\nmodel = 'a'\nsampling.temp = 1", "'temp'"),
        ("[[models]]\nmodel = 'a'\nidle_seconds = nan", "idle_seconds"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        read(tmp_path, text)
