import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def hollow(folder, model, *options):
    """A full-size model whose tensors are holes in a sparse file."""
    command = [sys.executable, "-m", "benchmarks.synthetic", model, folder / "model.gguf"]
    done = subprocess.run(
        [*command, *options, "--holes=all"], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    )
    return done.stdout.strip()
