"""`headrace serve --replicas`, on a real Ray with real weights. Needs the ray extra."""

import importlib.util
import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from huggingface_hub import snapshot_download
from prometheus_client.parser import text_string_to_metric_families
from support.serving import PATIENCE, serve_command, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra"),
]

OPTIONS = "--device", "cpu", "--ram", "900MiB", "--context", 4096, "--threads", 1
KEYS = "--api-key", "one", "--api-key", "two"
ENDLESS = {"max_tokens": 900, "ignore_eos": True, "stream": True}
A_CLUSTER = """
import os, sys
from headrace.server.replicas.cluster import local_ray
with local_ray() as address:
    print(address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def model():
    wanted = ["*.json", "model.safetensors"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)


@pytest.fixture(scope="module", autouse=True)
def no_other_host_is_tried(tmp_path_factory, model):
    refused = tmp_path_factory.mktemp("hosts") / "refused"
    refused.touch()
    guard = Path(__file__).parents[1] / "support" / "loopback_only"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(guard), prepend=os.pathsep)
        patch.setenv("REFUSED_HOSTS", str(refused))
        yield
    assert refused.read_text() == ""


@pytest.fixture(scope="class")
def served(model, tmp_path_factory):
    log = tmp_path_factory.mktemp("replicas") / "log"
    with serve_command(log, model, "--replicas", 2, *OPTIONS, *KEYS) as (process, server):
        server.http.headers["Authorization"] = "Bearer one"
        server.process = psutil.Process(process.pid)
        yield server


def metric(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {one.labels["replica"]: one.value for one in samples if one.name == f"headrace_{name}"}


def running(server):
    return metric(server, "sequences_running")


def chat(server, messages, **options):
    body = {"messages": messages, "max_tokens": 2, "temperature": 0}
    return server.http.post("/v1/chat/completions", json=body, **options).raise_for_status().json()


def endless(server, prompt):
    return server.http.stream("POST", "/v1/completions", json={"prompt": prompt, **ENDLESS})


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class TestOnThisMachine:
    def test_follow_up_turns_hit_the_prefix_cache(self, served):
        chats = [[{"role": "user", "content": f"{n} is my number. Say hello."}] for n in range(12)]
        earlier, hits = {}, []
        for turn in range(3):
            for n, messages in enumerate(chats):
                reply = chat(served, messages)
                usage = reply["usage"]
                if turn:
                    hits.append(usage["prompt_tokens_details"]["cached_tokens"] >= earlier[n])
                earlier[n] = usage["prompt_tokens"]
                messages += [reply["choices"][0]["message"], {"role": "user", "content": "And?"}]
        print(f"{sum(hits)} of {len(hits)} hit;", metric(served, "requests_total"))
        assert sum(hits) >= 0.9 * len(hits)
        assert all(metric(served, "requests_total")[rank] for rank in "01")

    def test_a_stored_response_is_continued(self, served):
        body = {"input": "Hello", "max_output_tokens": 1}
        for _ in range(6):
            reply = served.http.post("/v1/responses", json=body).raise_for_status().json()
            body |= {"input": reply["id"][-2:], "previous_response_id": reply["id"]}

    def test_keys_are_required_and_keep_their_prompts_apart(self, served):
        assert httpx.get(f"{served.url}/metrics", trust_env=False).status_code == 401
        assert httpx.get(f"{served.url}/health", trust_env=False).status_code == 200
        messages = [{"role": "user", "content": "This is private."}]
        chat(served, messages)
        usage = chat(served, messages, headers={"Authorization": "Bearer two"})["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        assert served.http.get("/ui/state").json()["engine"]["context"] == 4096
        assert served.http.post("/v1/completions", json={"prompt": {}}).status_code == 400

    def test_a_client_that_leaves_cancels_its_request(self, served):
        before = sum(metric(served, "generated_tokens_total").values())
        with endless(served, "Once") as reply:
            lines = reply.iter_lines()
            assert next(lines).startswith(("data: {", ":"))
            wait_for(lambda: sum(running(served).values()) == 1)
        wait_for(lambda: running(served) == {"0": 0, "1": 0})
        generated = sum(metric(served, "generated_tokens_total").values()) - before
        assert generated < ENDLESS["max_tokens"] / 2

    def test_a_stream_that_is_not_read_pauses_and_loses_nothing(self, served):
        def generated():
            return sum(metric(served, "generated_tokens_total").values())

        # More than the sockets' buffers take.
        body = {"messages": [{"role": "user", "content": "Hi"}], "n": 16, "top_logprobs": 20}
        body |= ENDLESS | {"max_tokens": 220}
        before = generated()
        with served.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            wait_for(lambda: generated() > before)
            wait_for(lambda: not any(running(served).values()))
            assert generated() - before < 16 * 220
            assert reply.read().count(b'"top_logprobs"') >= 0.99 * 16 * 220

    def test_every_port_is_on_loopback_and_ray_wants_its_token(self, served):
        listening = [
            connection.laddr
            for process in served.process.children(recursive=True)
            for connection in process.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        ]
        assert listening
        for host, port in listening:
            address = ipaddress.ip_address(host)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
            with suppress(httpx.TransportError):  # gRPC
                reply = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False)
                assert reply.status_code in (401, 403)

    def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(self, served):
        with ExitStack() as opened:
            streams = {}
            for attempt in range(40):
                with ExitStack() as tried:
                    before = running(served)
                    lines = tried.enter_context(endless(served, f"Story {attempt}")).iter_lines()
                    wait_for(lambda before=before: running(served) != before)
                    (rank,) = (rank for rank, n in running(served).items() if n > before[rank])
                    if streams.setdefault(rank, lines) is lines:
                        opened.push(tried.pop_all())
                wait_for(lambda: sum(running(served).values()) == len(streams))
                if len(streams) == 2:
                    break
            children = served.process.children(recursive=True)
            next(one for one in children if "ServeReplica" in one.cmdline()[0]).kill()
            for n in range(4):
                assert chat(served, [{"role": "user", "content": f"Meanwhile {n}"}])["choices"]
            (survivor,) = (rank for rank, n in running(served).items() if n)
            for rank, lines in streams.items():
                if rank != survivor:
                    with pytest.raises(httpx.RemoteProtocolError):
                        list(lines)
            assert "data: [DONE]" in list(streams[survivor])
        wait_for(lambda: running(served) == {"0": 0, "1": 0})

    def test_stopping_the_server_stops_ray(self, served):
        children = served.process.children(recursive=True)
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(PATIENCE) == 0
        wait_for(lambda: not any(map(is_alive, children)))


def test_a_cluster_is_joined_with_its_token_and_left_as_it_was(model, tmp_path, monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", A_CLUSTER], **pipes) as cluster:
        address, token = cluster.stdout.readline().split()
        options = "--replicas", 1, "--ray-address", address, "--device", "cpu", "--context", 512
        monkeypatch.setenv("RAY_AUTH_MODE", "token")

        def refusal(name, key):
            monkeypatch.setenv("RAY_AUTH_TOKEN", key)
            with pytest.raises(AssertionError) as said, serve_command(log, name, *options):
                pass
            return str(said.value)

        log = tmp_path / "log"
        assert "headrace: Cannot join the Ray cluster" in refusal(model, "wrong")
        assert "headrace: The replicas did not start" in refusal(tmp_path / "none.gguf", token)
        with serve_command(log, model, *options) as (process, server):
            assert chat(server, [{"role": "user", "content": "Hello"}])["choices"]
            process.terminate()
            assert process.wait(PATIENCE) == 0
        nodes = psutil.Process(cluster.pid).children(recursive=True)
        replicas = [one for one in nodes if "ServeReplica" in " ".join(one.cmdline())]
        wait_for(lambda: not any(map(is_alive, replicas)))
