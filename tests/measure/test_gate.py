"""`headrace gate` against mock servers that this module starts on the loopback interface."""

import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.evidence import CALM, edit_json, rehash
from support.tiny_models import quick_model

from headrace.cli.main import main
from headrace.measure.gate import runner
from headrace.measure.records import EvidenceError
from headrace.measure.verify import verify


@dataclass
class Behaviour:
    """The mock's tokens are letters, and each is decided by the length of its history."""

    delay: float = 0.0
    wrong_at: tuple = ()  # history lengths at which it says something else
    most_tokens: int = 1000
    cached_tokens: int = 0
    broken_event: str = ""
    key: str = ""
    requests: list = field(default_factory=list)

    def events(self, body):
        start, count = len(body["prompt"]), body["max_tokens"]
        count = min(count, self.most_tokens) if body["ignore_eos"] else count
        for length in range(start, start + count):
            time.sleep(self.delay if body["ignore_eos"] else 0)
            letter = "?" if length in self.wrong_at else chr(ord("a") + length % 26)
            yield self.broken_event or json.dumps({"choices": [{"text": letter}]})
        yield json.dumps({"choices": [{"text": "", "finish_reason": "length"}]})
        usage = {"prompt_tokens": start, "completion_tokens": count}
        usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        yield json.dumps({"choices": [], "usage": usage, "system_fingerprint": "b42"})
        yield "[DONE]"


@contextmanager
def serving(behaviour):
    class Handler(BaseHTTPRequestHandler):
        def begin(self):
            authorised = self.headers.get("Authorization", "Bearer ") == f"Bearer {behaviour.key}"
            self.send_response(200 if authorised else 401)
            self.end_headers()

        def do_GET(self):
            self.begin()
            self.wfile.write(b'{"data": [{"id": "/home/ana/tiny"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            behaviour.requests.append(body)
            self.begin()
            for event in behaviour.events(body):
                self.wfile.write(f"data: {event}\r\n\r\n".encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def exit_status(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return quick_model(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def goldens(model):
    path = model.with_name("goldens.json")
    with serving(Behaviour()) as url:
        assert exit_status("gate", model, "--a", url, "--goldens", path, "--record") == 0
    return path


@pytest.fixture
def gate(model, goldens, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "watch", lambda action, owns_the_work: (action(), CALM))

    def run(a=None, b=None, *more, model=model, goldens=goldens):
        with serving(a or Behaviour()) as first, serving(b or Behaviour()) as second:
            servers = ["--a", first, "--b", f"{second}/v1/", "--out", tmp_path / "out"]
            load = ["--prompt", 32, "--decode", 4, "--concurrency", "1,2", "--rounds", 1]
            check = ["--goldens", goldens] if goldens else []
            status = exit_status("gate", model, *servers, *load, *check, *more)
        return status, verify(tmp_path / "out")

    return run


def test_both_servers_get_the_same_fresh_prompts(gate, tmp_path):
    a, b = Behaviour(delay=0.005), Behaviour(key="open-sesame")
    _, summary = gate(a, b, "--b-key", "open-sesame")
    assert summary.valid and summary.findings[0].estimate.a < 1 / 0.005
    checks = [(c.tokens_compared, c.tokens_agreeing) for c in summary.checks]
    assert checks == [(96, 96)] * 2 and all(c.goldens_cover_checkpoint for c in summary.checks)
    sent = [sorted(tuple(r["prompt"]) for r in one.requests if r["ignore_eos"]) for one in (a, b)]
    assert sent[0] == sent[1] and len(set(sent[0])) == 2 + 3 * (1 + 2)
    assert {len(prompt) for prompt in sent[0]} == {32}
    published = "".join(path.read_text() for path in (tmp_path / "out").rglob("*.*"))
    assert "serving ~/tiny, b42" in published
    assert "open-sesame" not in published and "/home/ana" not in published


@pytest.mark.parametrize(("pace", "expected"), [(0.008, 0), (0.01, 0), (0.0125, 1)])
def test_only_a_slower_server_loses(gate, monkeypatch, pace, expected):
    def make_run(driver, slot):
        """Real exchanges on an exact clock, since the test machine may be busy."""
        run, log = real_run(driver, slot)
        step = pace if slot.arm == "B" else 0.01
        times = {"sent_s": 0.0, "text_arrivals_s": [0.1 + i * step for i in range(4)]}
        exchanges = [replace(one, **times, ended_s=0.1 + 3 * step) for one in run.exchanges]
        return replace(run, exchanges=exchanges), log

    real_run = runner._Driver.make_run
    monkeypatch.setattr(runner._Driver, "make_run", make_run)
    status, summary = gate()
    assert status == expected and summary.valid
    two_clients = [finding.estimate.b for finding in summary.findings[4:]]
    assert two_clients == pytest.approx([8 / (0.1 + 3 * pace), 100, 1000 * pace, 1000 * pace])


def test_a_bundle_keeps_only_the_lengths_and_a_digest_of_a_users_prompts(gate, tmp_path):
    (tmp_path / "prompts.txt").write_text("My PIN is 7391\nAnd hers?\n")
    server = Behaviour()
    _, summary = gate(server, None, "--prompts", tmp_path / "prompts.txt")
    assert summary.valid and bytes(server.requests[-1]["prompt"]).endswith((b"7391", b"hers?"))
    stored = json.loads((tmp_path / "out/tokens.json").read_text())
    assert stored["prompts"] == [] and stored["withheld"]["lengths"] == [14, 9]


def test_an_error_that_quotes_a_users_prompt_is_shown_but_not_stored(gate, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("My PIN is 7391\n")
    server = Behaviour(broken_event='{"error": "cannot read: My PIN is 7391"}')
    assert gate(server, None, "--prompts", tmp_path / "prompts.txt")[0] == 2
    assert "My PIN" in capsys.readouterr().err
    assert not any("My PIN" in path.read_text() for path in (tmp_path / "out").rglob("*.*"))


def test_a_skipped_check_is_invalid(gate):
    status, summary = gate(goldens=None)
    assert status == 2 and "skipped" in summary.problems[0]
    assert summary.checks[0].tokens_compared == 0


def test_goldens_of_another_checkpoint_are_invalid(gate, tmp_path):
    status, summary = gate(model=quick_model(tmp_path, "llama", seed=1))
    assert status == 2 and "another checkpoint" in summary.problems[0]
    assert summary.checks[0].goldens_cover_checkpoint is False


def test_zero_tokens_compared_is_invalid(gate, goldens, tmp_path):
    (empty := tmp_path / "empty.json").write_text(goldens.read_text())
    edit_json(empty, lambda recorded: recorded.update(cases=[]))
    status, summary = gate(goldens=empty)
    assert status == 2 and "0 of 0 golden tokens" in summary.problems[0]


def test_one_different_token_costs_one_token(gate, goldens):
    cases = json.loads(goldens.read_text())["cases"]
    early = min(len(case["prompt"]) for case in cases) + 1
    _, summary = gate(Behaviour(wrong_at=(early,)), Behaviour(wrong_at=tuple(range(0, 200, 6))))
    assert [(c.tokens_compared, c.tokens_agreeing) for c in summary.checks] == [(96, 95), (96, 80)]
    assert summary.problems == ["server B repeats under 90% of the golden tokens"]


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        (Behaviour(most_tokens=3), "3 tokens, not 4"),
        (Behaviour(cached_tokens=30), "from a cache"),
        (Behaviour(broken_event="{"), "malformed event"),
        (Behaviour(broken_event='{"error": "full"}'), "reported 'full'"),
        (Behaviour(key="secret"), "answered 401"),
    ],
)
def test_unequal_work_or_a_broken_server_is_invalid(gate, behaviour, reason):
    status, summary = gate(Behaviour(), behaviour)
    assert status == 2 and reason in summary.problems[0]


def test_verify_recomputes_the_golden_check_from_the_replies(gate, tmp_path):
    gate(Behaviour(), Behaviour(most_tokens=3))
    edit_json(tmp_path / "out/runs/001.json", lambda run: run["answers"].pop())
    rehash(tmp_path / "out")
    with pytest.raises(EvidenceError, match="but the raw runs give"):
        verify(tmp_path / "out")


@pytest.mark.parametrize("arguments", [["--a", "nowhere:80"], ["--a", "ftp://x"], []])
def test_gate_has_no_default_address(model, arguments):
    assert exit_status("gate", model, *arguments) == 2
