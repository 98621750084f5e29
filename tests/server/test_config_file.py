"""The file of `serve --config`."""

import re
from pathlib import Path

import pytest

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
        ("[[models]]\nmodel = 'a'\nram = '33GiB'", "--ram 32GiB"),
        ("[[models]]\nmodel = 'a'\nsampling.temp = 1", "'temp'"),
        ("[[models]]\nmodel = 'a'\nidle_seconds = nan", "idle_seconds"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    with pytest.raises(RequestError, match=re.escape(cause)):
        read(tmp_path, text)
