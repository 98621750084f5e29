"""A real server on a loopback port, over a scripted model or any engine."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from prometheus_client.parser import text_string_to_metric_families

from headrace.server.app import http_server
from headrace.server.http.listening import bind, url_of
from headrace.server.service import Service
from headrace.server.settings import Settings
from headrace.text import GenerationConfig
from support.chat_models import END, small_kit
from support.scripted import ScriptedEngine

PATIENCE = 120  # seconds; only a hang takes this long
DOCS = Path(__file__).parents[2] / "docs"


class Server:
    def __init__(self, url, engine=None, text=None):
        self.url, self.engine, self.text = url, engine, text
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)

    @property
    def openai(self):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE
        )

    @property
    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url, api_key="unused", max_retries=0, timeout=PATIENCE
        )

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body))

    def connect(self, path=None, body=b"", *, length=None, closing=False):
        """A socket that has sent a POST, if given a path, and reads only when the caller does."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", urlsplit(self.url).port))
        if path:
            head = (
                f"POST {path} HTTP/1.1\r\nHost: localhost\r\n" + "Connection: close\r\n" * closing
            )
            connection.sendall(
                f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body
            )
        return connection

    def stop(self):
        """As SIGTERM would."""
        self.listener.should_exit = True

    def chat(self, content="Hello", **body):
        body.setdefault("messages", [{"role": "user", "content": content}])
        return self.post("/v1/chat/completions", **body)

    def say(self, script, *, spelt=False):
        """Script the model with text, or a function from the prompt's text to text.

        If `spelt`, every byte is a token of its own, tags included.
        """
        tokenizer = self.text.tokenizer
        single = {tokenizer.token_bytes(token): token for token in range(256)}

        def reply(prompt):
            text = script(tokenizer.decode(prompt, True)) if callable(script) else script
            ids = [single[bytes([b])] for b in text.encode()] if spelt else tokenizer.encode(text)
            return [*ids, tokenizer.controls[END]]

        self.engine.reply = reply

    @property
    def prompt(self):
        """The latest one that reached the engine."""
        return self.text.tokenizer.decode(self.engine.requests[-1].prompt, keep_special=True)

    def metrics(self):
        """Each sample's value, by its name and then its labels' values."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {(one.name, *one.labels.values()): one.value for f in families for one in f.samples}

    def wait_until_idle(self):
        def idle():
            status = self.engine.status()
            return not (status.running or status.waiting or status.pages.active)

        wait_for(idle)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def peak_bytes(process):
    """The most that it has had resident, as Linux reports it."""
    return 1024 * int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    )


def documented(heading, url):
    """The first block of code under a heading of the clients' page, pointed at `url`."""
    page = (DOCS / "clients.md").read_text()
    block = re.search(rf"# {heading}\n.*?```\w+\n(.*?)```", page, re.DOTALL)[1]
    return block.replace("http://127.0.0.1:8000", url)


def events(response):
    """The JSON payloads of a stream of server-sent events."""
    assert response.status_code == 200, response.text
    lines = response.text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


@contextmanager
def serving(engine, text, **settings):
    service = Service(engine, text, "test-model", Settings(**{"drain_seconds": 1} | settings))
    with bind("127.0.0.1", 0) as listener, closing(service):
        uvicorn = http_server(service)
        server = Server(url_of(listener), engine, text)
        server.service, server.listener = service, uvicorn
        thread = threading.Thread(target=uvicorn.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.http.close()
            server.stop()
            thread.join()


@contextmanager
def scripted_server(template="xml", *, settings=None, sampling=None, **engine_options):
    text = small_kit(template, generation=GenerationConfig(sampling or {}))
    with (
        ScriptedEngine(None, text.tokenizer.size, **engine_options) as engine,
        serving(engine, text, **settings or {}) as server,
    ):
        server.say("Hello.")
        yield server


@contextmanager
def serve_command(log, *arguments):
    """`headrace serve` as a process. Yields it and a client; its messages go to the file `log`."""
    command = [sys.executable, "-c", "from headrace.cli.main import main; main()", "serve"]
    with log.open("w") as messages:
        process = subprocess.Popen([*command, *map(str, arguments), "--port", "0"], stderr=messages)
    try:
        wait_for(lambda: " at http" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        server = Server(re.search(r" at (http\S+)", log.read_text())[1])
        with closing(server.http):
            yield process, server
    finally:
        process.kill()
        process.wait()
