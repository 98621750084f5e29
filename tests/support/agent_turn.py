"""One turn of a real coding agent against a scripted model. Prints what happened, as JSON.

Run it inside a network namespace of its own: `python -m support.agent_turn AGENT PROGRAM FOLDER`.
Each agent gets the settings that docs/clients.md gives for it.
"""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

from support.chat_models import xml_call
from support.serving import documented, scripted_server

QUESTION = "What is in note.txt?"
SECRET = "the-weir-is-open"
ANSWER = "The note has been read."
KEY = "local"


def claude(url, home):
    environment = dict(re.findall(r"(\w+)=(\S+)", documented("Claude Code", url)))
    return ["-p"], environment, xml_call("Read", file_path=home / "note.txt", limit=10)


def codex(url, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(documented("Codex", url))
    call = xml_call("exec_command", cmd="cat note.txt", login="false")
    return ["exec", "--skip-git-repo-check"], {"HEADRACE_API_KEY": KEY}, call


def opencode(url, home):
    (home / "opencode.json").write_text(documented("opencode", url))
    environment = {"OPENCODE_DISABLE_MODELS_FETCH": "1"}
    return ["run"], environment, xml_call("read", filePath=home / "note.txt", limit=10)


AGENTS = {"claude": claude, "codex": codex, "opencode": opencode}


def main(agent, program, folder):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this network namespace has more than loopback")
    home = Path(folder)
    (home / "note.txt").write_text(SECRET)
    options = {"context": 131_072, "chunk": 65_536, "window": 131_072}
    with scripted_server(settings={"api_keys": {KEY}}, **options) as server:
        arguments, environment, call = AGENTS[agent](server.url, home)
        server.say(lambda prompt: reply(prompt, call))
        client = subprocess.run(
            [program, *arguments, QUESTION],
            env={"HOME": folder, "PATH": "/usr/local/bin:/usr/bin:/bin", **environment},
            cwd=home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )
        decode = server.text.tokenizer.decode
        prompts = [decode(request.prompt, keep_special=True) for request in server.engine.requests]
    outcome = {"status": client.returncode, "output": client.stdout, "errors": client.stderr}
    print(json.dumps(outcome | {"prompts": prompts}))


def reply(prompt, call):
    thought = "I should look.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
    return thought + (ANSWER if "<tool_response>" in prompt else call)


if __name__ == "__main__":
    main(*sys.argv[1:])
