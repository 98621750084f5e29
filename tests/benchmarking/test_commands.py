import importlib

import pytest
from support.synthetic import ROOT

# The others need llama.cpp, or a GPU's driver.
FOLDERS = "engine", "quality", "tiers", "speed/workers"
SCRIPTS = [
    path for folder in FOLDERS for path in sorted((ROOT / "benchmarks" / folder).glob("*.py"))
]


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_a_command_still_finds_what_it_imports(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    assert module.__doc__
