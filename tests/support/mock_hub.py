"""A Hugging Face hub on the loopback address, which serves ranges and can drop connections."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from huggingface_hub import constants, hf_api

LARGE = ".gguf", ".safetensors"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def tree_entry(name, content):
    entry = {"type": "file", "path": name, "size": len(content)}
    entry["oid"] = hashlib.sha1(content).hexdigest()
    if name.endswith(LARGE):
        sha256 = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": len(content), "pointerSize": 130}
    return entry


class MockHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", cache
        self.commits, self.refs = {}, {}
        self.requests = []
        self.sent = []  # of weights: file, first byte and count
        self.drop_after = None  # bytes of each response with weights
        self.stall_at = None  # an offset in any file of weights
        self.stalled = threading.Event()
        self.honours_ranges = True

    def publish(self, repo, files, branch="main"):
        """Returns the new commit."""
        commit = hashlib.sha1(f"{self.url} {len(self.commits)}".encode()).hexdigest()
        files = {"README.md": b"# A model", **files}
        self.commits[commit] = files, {name: tree_entry(name, data) for name, data in files.items()}
        self.refs.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    @property
    def bytes_sent(self):
        return sum(count for _, _, count in self.sent)

    def forget_requests(self):
        self.requests, self.sent = [], []

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        hub.requests.append(path)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", path)
        repo, kind, revision, name = map(unquote, route.groups())
        if repo not in hub.refs:
            code = "GatedRepo" if repo == "test/gated" else "RepoNotFound"
            return self.reply(404, b"{}", {"X-Error-Code": code})
        if not (commit := hub.refs[repo].get(revision)):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files, tree = hub.commits[commit]
        if kind != "resolve":
            answer = list(tree.values()) if kind == "tree" else {"id": repo, "sha": commit}
            return self.reply(200, json.dumps(answer).encode(), {})
        headers = {"X-Repo-Commit": commit}
        if name not in files:
            return self.reply(404, b"{}", headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = '"{}"'.format(tree[name].get("lfs", tree[name])["oid"])
        self.send_file(name, files[name], headers)

    do_HEAD = do_GET

    def send_file(self, name, content, headers):
        hub, status, start, end = self.server, 200, 0, len(content)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and hub.honours_ranges:
            status, start, end = 206, int(wanted[1]), min(end, int(wanted[2]) + 1)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
        stop, stalls = end, False
        if name.endswith(LARGE) and self.command == "GET":
            stalls = hub.stall_at is not None and start < hub.stall_at < end
            stop = hub.stall_at if stalls else min(end, start + (hub.drop_after or end))
            hub.sent.append((name, start, stop - start))
        self.reply(status, content[start:stop], headers | {"Content-Length": end - start})
        if stalls:
            hub.stalled.set()
            self.rfile.read(1)  # until the client hangs up

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(folder, monkeypatch):
    """Points the real client at it, in this process and in any child, with a cache in `folder`."""
    with MockHub(folder / "cache") as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": hub.cache, "HF_HOME": folder}
        variables |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": 1}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def offline():
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = False
