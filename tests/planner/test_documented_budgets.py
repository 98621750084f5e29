"""The commands of the budgets page run, in order, on a small model."""

import re
import shlex
from pathlib import Path

import pytest
from support.tiny_models import quick_model

from headrace.cli.main import main
from headrace.cli.plan import ROWS

PAGE = (Path(__file__).parents[2] / "docs/budgets.md").read_text()


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    model = str(quick_model(tmp_path, "granitemoe", max_position_embeddings=256))
    monkeypatch.chdir(tmp_path)
    # A budget covers the whole process, and this one may hold other tests' models.
    monkeypatch.setattr("headrace.planner.machine.resident_bytes", lambda: 1)
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        with pytest.raises(SystemExit) as ending:
            main([model if word == "MODEL" else word for word in shlex.split(line)[1:]])
        assert ending.value.code == 0, line
    printed = capsys.readouterr().out
    assert all(label in printed and label in PAGE for label in ROWS.values())
    assert "Optimal" in printed and Path("curves.svg").read_text().startswith("<svg")
