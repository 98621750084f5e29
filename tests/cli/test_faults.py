"""What `headrace run` does when the files, the machine or the user get in the way."""

import re
import signal
import subprocess
import sys

import pytest
from support.fake_driver import install_driver
from support.tiny_models import TinyModel

from headrace.checkpoint import open_checkpoint

ON_CPU = "--device", "cpu", "--threads", "1"


@pytest.fixture
def tiny(tmp_path):
    return TinyModel(tmp_path, "qwen35moe", num_hidden_layers=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    return TinyModel(folder, "qwen35moe", max_position_embeddings=65_536).gguf


def truncated(tiny):
    tiny.gguf.write_bytes(tiny.gguf.read_bytes()[:-1024])
    return tiny.gguf


def missing_shard(tiny):
    folder = tiny.write_safetensors("shards", shards=3)
    max(folder.glob("*.safetensors")).unlink()
    return folder


def lfs_pointer(tiny):
    tiny.gguf.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    return tiny.gguf


def unknown_architecture(tiny):
    (tiny.safetensors / "config.json").write_text('{"model_type": "mamba"}')
    return tiny.safetensors


def not_a_number_in(name):
    def damage(tiny):
        extent = open_checkpoint(tiny.gguf).tensors[name].data
        with tiny.gguf.open("r+b") as file:
            file.seek(extent.offset)
            file.write(b"\xff" * extent.nbytes)
        return tiny.gguf

    return damage


@pytest.mark.parametrize(
    ("damage", "cause", "remedy"),
    [
        (truncated, "is truncated", "download it again"),
        (missing_shard, "shard is missing", "Download it"),
        (lfs_pointer, "Git LFS pointer", "git lfs pull"),
        (unknown_architecture, "'mamba'", "Use a model of"),
        *(
            (not_a_number_in(f"{name}.weight"), "not finite", "download them again")
            for name in ("token_embd", "blk.0.ffn_gate_inp", "blk.1.ffn_up_exps", "output")
        ),
    ],
)
def test_a_bad_model_gets_one_line_and_no_text(headrace, tiny, damage, cause, remedy):
    code, text, notes = headrace("run", damage(tiny), "Hello", "--context", 256, *ON_CPU)
    (line,) = [line for line in notes.splitlines() if not line.startswith("Running on")]
    assert (code, text) == (1, "")
    assert line.startswith("headrace: ") and cause in line and remedy in line


@pytest.fixture
def gpu_without_the_extra(monkeypatch):
    install_driver(monkeypatch, missing=["cuda"])


@pytest.mark.parametrize(("device", "status"), [("auto", 0), ("cuda", 1)])
def test_a_gpu_without_the_extra_gets_the_command_that_installs_it(
    headrace, model, gpu_without_the_extra, device, status
):
    code, _, notes = headrace("run", model, "Hello", "--device", device, "--max-tokens", 1)
    assert code == status
    assert re.search(r"Some GPU cannot be used: .*pip install .*\[cuda\]", notes)


def start(model, prompt="Hello", preamble="", **streams):
    """A process whose reply never ends."""
    program = f"{preamble}\nfrom headrace.cli.main import main; main()"
    options = *ON_CPU, "--context", "65536", "--ignore-eos", "--temperature", "2"
    return subprocess.Popen(
        [sys.executable, "-c", program, "run", model, prompt, *options],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
        # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


# Presses Ctrl-C in the first call of a function, and writes a dot for each call.
INTERRUPT_IN = """
import os, signal, time
import {module} as module
original, calls = module.{function}, []
def interrupted(*arguments):
    os.write(1, b".")
    if not calls:
        os.kill(os.getpid(), signal.SIGINT)
    calls.append(time.sleep(0.2))
    return original(*arguments)
module.{function} = interrupted
"""


def test_ctrl_c_during_the_imports_is_quiet(model):
    preamble = (
        "import os, signal, sys\n"
        "def on(event, values):\n"
        "    if event == 'import' and values[0] == 'typer': os.kill(os.getpid(), signal.SIGINT)\n"
        "sys.addaudithook(on)"
    )
    with start(model, preamble=preamble) as child:
        assert child.communicate() == (b"", b"")
    assert child.returncode == 130


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("headrace.backends.cpu.weights", "read_into"),
        ("headrace.backends.cpu.backend", "CpuPrefill.run"),
    ],
    ids=["load", "prefill"],
)
def test_ctrl_c_abandons_the_work_in_hand(model, module, function):
    """Either function would be called over twenty times."""
    with start(model, "a" * 20_000, INTERRUPT_IN.format(module=module, function=function)) as child:
        calls, notes = child.communicate()
    assert child.returncode == 130
    assert 0 < len(calls) < 10
    assert not re.search(b"Traceback|Exception|Error", notes)


@pytest.mark.parametrize(
    ("act", "code"),
    [(lambda p: p.send_signal(signal.SIGINT), 130), (lambda p: p.stdout.close(), 1)],
    ids=["ctrl-c", "closed pipe"],
)
def test_an_interrupted_reply_ends_quietly(model, act, code):
    with start(model) as child:
        child.stdout.read(1)
        act(child)
        notes = child.stderr.read().decode()
    assert child.returncode == code
    assert not re.search("Traceback|Exception|Error|decode", notes)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_gets_one_line(model):
    with open("/dev/full", "w") as full, start(model, stdout=full) as child:
        notes = child.stderr.read().decode()
    assert child.returncode == 1
    assert notes.splitlines()[-1].startswith("headrace: No space left on device")


@pytest.mark.parametrize("command", [(), ("plan",)])
def test_the_short_flag_for_help(headrace, command):
    assert headrace(*command, "-h") == headrace(*command, "--help")
