"""No command replaces a file that exists."""

import os
from pathlib import Path

import pytest

TRACE = Path(__file__).parents[1] / "released/samples/routing.trace"
WRITERS = [
    ("run", "absent.gguf", "hi", "--trace"),
    ("bench", "absent.gguf", "--trace"),
    ("simulate", TRACE, "--svg"),
]


@pytest.mark.parametrize("command", WRITERS, ids=lambda command: command[0])
@pytest.mark.parametrize("name", ["model.gguf", "link"])
def test_an_existing_file_is_refused_before_any_work(headrace, tmp_path, command, name):
    (tmp_path / "model.gguf").write_text("precious")
    (tmp_path / "link").symlink_to("model.gguf")
    status, _, notes = headrace(*command, tmp_path / name)
    assert status == 1 and f"{name} exists already. Give {command[-1]} a new file" in notes
    assert (tmp_path / "model.gguf").read_text() == "precious"


def test_a_device_may_be_written_to(headrace):
    assert headrace("simulate", TRACE, "--svg", os.devnull)[0] == 0
