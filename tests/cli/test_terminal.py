"""The chat on a real pseudo-terminal, and its Markdown."""

import os
import pty
import re
import select
import subprocess
import sys

import pytest
from support.serving import PATIENCE
from support.tiny_models import quick_model

from headrace.cli.markdown import MarkdownChannel

# The model answers in Markdown with the number of lines in the last message.
PROGRAM = r"""
from support.scripted import ScriptedEngine
from headrace.cli import run
from headrace.cli.main import main
def reply(prompt):
    asked = bytes(t if t < 256 else 0 for t in prompt).split(b"\0")[-3].split(b"\n")[1:]
    return [*b"**got** " + b"+".join(asked) + b".", 259]
run.load = lambda *arguments, **options: ScriptedEngine(reply, 320)
main()
"""
REPLY = """# Title

Use List<int> and 2 * 3 * 4, see [the page](http://example.com/a).

1. one

2. two

```python
x = 1

y = 2
```

[1]: http://example.com/b

| a | b |
|---|---|
| c | d |
"""


def plain(text):
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", text)


def test_editing_history_and_several_lines(tmp_path):
    ours, theirs = pty.openpty()
    model = quick_model(tmp_path, "llama", num_hidden_layers=1)
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["PROMPT_TOOLKIT_NO_CPR"] = "1"  # this terminal would not report its cursor
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = [sys.executable, "-c", PROGRAM, "run", model]

    def type_and_read(keys):
        """Up to the next prompt, where the editor asks for pastes to be marked."""
        os.write(ours, keys)
        seen = b""
        while b"\x1b[?2004h" not in seen:
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 65_536)
        return seen.decode()

    with subprocess.Popen(command, env=environment, **streams) as child:
        try:
            type_and_read(b"")
            shown = type_and_read(b"ac\x1b[Db\r")
            assert "got abc." in plain(shown) and "\x1b[1mgot" in shown
            assert "got abcd." in plain(type_and_read(b"\x1b[Ad\r"))
            assert "got one+two." in plain(type_and_read(b"one\x1b\rtwo\r"))
            assert "got x+y." in plain(type_and_read(b"\x1b[200~x\ny\x1b[201~\r"))
            os.write(ours, b"\x04")
            assert child.wait(PATIENCE) == 0
        finally:
            child.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize("size", [1, 7, len(REPLY)])
def test_markdown_loses_no_text_however_it_arrives(capsys, size):
    channel = MarkdownChannel()
    for start in range(0, len(REPLY), size):
        channel.write(REPLY[start : start + size] + "\x1b")
    channel.close()
    shown = capsys.readouterr().out
    wanted = [
        "Title",
        "List<int>",
        "2 * 3 * 4",
        "example.com/a",
        "1 one",
        "2 two",
        "x = 1",
        "y = 2",
    ]
    wanted += ["example.com/b", "c  d"]
    assert re.fullmatch(".*" + ".*".join(map(re.escape, wanted)) + ".*", shown, re.DOTALL), shown
    assert shown.count("Title") == shown.count("x = 1") == 1
    assert not re.search("#|```|\x1b", shown)
