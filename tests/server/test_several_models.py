"""`headrace serve A B`, with real workers."""

import re
import signal
import stat
from pathlib import Path

import anthropic
import ollama
import openai
import psutil
import pytest
from support.chat_models import TEMPLATES
from support.serving import PATIENCE, serve_command, wait_for
from support.tiny_models import quick_model

from headrace.platform.kernel_files import read_fields
from headrace.sizes import MIB, parse_size

CPU = ["--device", "cpu", "--threads", 1, "--request-ram", "48MiB"]
KEYS = ["--api-key", "secret-one", "--api-key", "secret-two"]
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
CONFIG = """
version = 1

[[models]]
name = "moe"
model = "{}"
context = 4096

[[models]]
name = "dense"
model = "{}"
context = 512
sampling = {{ max_tokens = 3 }}
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    lean = {"num_hidden_layers": 2, "chat_template": TEMPLATES["bare"]}
    files = [quick_model(tmp_path_factory.mktemp(a), a, **lean) for a in ("qwen3moe", "llama")]
    path = tmp_path_factory.mktemp("config") / "models.toml"
    path.write_text(CONFIG.format(*files))
    return path


@pytest.fixture(scope="module")
def supervised(config):
    log = config.with_name("log")
    with serve_command(log, "--config", config, *CPU, *KEYS) as (process, server):
        server.http.headers["Authorization"] = "Bearer secret-one"
        server.process, server.log = psutil.Process(process.pid), log
        yield server


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def socket_folder(worker):
    (path,) = {one.laddr for one in worker.net_connections("unix") if one.laddr}
    return Path(path).parent


def loaded(server):
    return [model["name"] for model in server.http.get("/api/ps").json()["models"]]


def complete(server, model, **more):
    return server.post("/v1/completions", model=model, prompt="a" * 200, ignore_eos=True, **more)


def test_models_are_listed_unloaded_and_a_request_loads_the_one_that_it_names(supervised):
    server = supervised
    listed = server.http.get("/v1/models").json()["data"]
    assert {one["id"]: one["max_model_len"] for one in listed} == {"moe": 4096, "dense": 512}
    details = server.post("/api/show", model="dense").json()["details"]
    assert (details["family"], details["format"]) == ("llama", "gguf")
    unknown = complete(server, "other")
    assert unknown.status_code == 404 and "moe, dense" in unknown.text
    for status, header in {401: "Authorization", 403: "Origin"}.items():
        assert server.http.post("/api/chat", json={}, headers={header: "x"}).status_code == status
    assert server.http.get("/ui/state").json()["engine"] is None
    assert loaded(server) == [] == server.process.children()

    answer = complete(server, "Dense:latest").json()
    assert (answer["model"], answer["usage"]["completion_tokens"]) == ("dense", 3)
    assert loaded(server) == ["dense"]
    assert server.http.get("/ui/state?model=dense").json()["engine"]["context"] == 512


def test_a_worker_is_private_and_keeps_each_keys_prompts_apart(supervised):
    def cached(key):
        body = {"model": "dense", "prompt": "b" * 200}
        headers = {"Authorization": "", "x-api-key": key}
        usage = supervised.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 100

    assert [cached(f"secret-{key}") for key in ("one", "two", "one")] == [False, False, True]
    for worker in supervised.process.children():
        assert worker.net_connections("inet") == [] and "secret" not in " ".join(worker.cmdline())
        assert stat.S_IMODE(socket_folder(worker).stat().st_mode) == 0o700


def test_hanging_up_cancels_and_a_crash_leaves_the_other_model_serving(supervised):
    server = supervised
    complete(server, "dense")
    (dense,) = server.process.children()
    with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        assert '"model":"moe"' in next(response.iter_lines())
    wait_for(lambda: re.search("moe: .* the client left", server.log.read_text()))

    (moe,) = set(server.process.children()) - {dense}
    with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        moe.kill()
        assert b'"error":{"message":"the process of moe ended' in response.read()
    assert complete(server, "dense").status_code == 200 and is_alive(dense)
    wait_for(lambda: loaded(server) == ["dense"])
    assert complete(server, "moe").status_code == 200
    metrics = server.metrics()
    assert [metrics[f"headrace_model_{n}_total", "moe"] for n in ("loads", "failures")] == [2, 1]
    assert [metrics["headrace_context_tokens", name] for name in ("moe", "dense")] == [4096, 512]
    assert metrics["headrace_http_responses_total", "/v1/completions", "200"] >= 5
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("protocol", ["responses", "messages", "ollama"])
def test_a_crash_reaches_each_client_as_its_own_error(supervised, protocol):
    url, key, endless = supervised.url, "secret-one", {"ignore_eos": True}
    chat = {"model": "moe", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    if protocol == "responses":
        client, error = openai.OpenAI(base_url=f"{url}/v1", api_key=key), openai.APIError
        events = client.responses.create(model="moe", input="Hi", stream=True, extra_body=endless)
    elif protocol == "messages":
        client, error = anthropic.Anthropic(base_url=url, api_key=key), anthropic.APIStatusError
        events = client.messages.create(**chat, max_tokens=3000, extra_body=endless)
    else:
        client = ollama.Client(url, headers={"Authorization": f"Bearer {key}"}, trust_env=False)
        events, error = (
            client.chat(**chat, options={"temperature": 0, "num_predict": 3000}),
            ollama.ResponseError,
        )
    next(events)
    for worker in supervised.process.children():
        worker.kill()
    with pytest.raises(error, match="the process of moe ended"):
        list(events)
    wait_for(lambda: not loaded(supervised))


def test_ollamas_keep_alive_unloads_a_model(supervised):
    key = {"Authorization": "Bearer secret-one"}
    client = ollama.Client(supervised.url, headers=key, trust_env=False, timeout=PATIENCE)
    assert client.generate("dense", "Hi", keep_alive="10ms").eval_count > 0
    wait_for(lambda: "dense" not in loaded(supervised))
    assert client.chat("moe", keep_alive=0).done_reason == "unload"
    wait_for(lambda: not supervised.process.children())


@pytest.mark.slow
def test_a_prompt_on_disk_outlives_its_models_unloading(config, tmp_path):
    options = "--config", config, *CPU, "--prompt-cache", tmp_path / "prompts"
    body = {"model": "moe", "prompt": "a" * 300, "raw": True, "keep_alive": 0, "stream": False}
    with serve_command(tmp_path / "log", *options) as (process, server):
        for cached in 0, 299:
            reply = server.post("/api/generate", **body, max_tokens=1).json()
            assert reply["prompt_eval_cached_count"] == cached
            wait_for(lambda: not psutil.Process(process.pid).children())


def test_a_worker_cleans_up_and_ends_when_its_supervisor_is_killed(supervised):
    complete(supervised, "dense")
    (worker,) = supervised.process.children()
    folder = socket_folder(worker)
    supervised.process.kill()
    wait_for(lambda: not is_alive(worker))
    assert not folder.exists()


@pytest.mark.slow
def test_models_swap_within_a_budget_for_one_and_sigterm_lets_a_reply_finish(supervised, config):
    shares = re.findall(r"(?:takes|supervisor has) (\S+iB)", supervised.log.read_text())
    moe, dense, supervisor = map(parse_size, shares)
    ram = supervisor + max(moe, dense) + 20 * MIB
    log, options = config.with_name("tight"), [*CPU, "--ram", ram]
    with serve_command(log, "--config", config, *options) as (process, server):
        parent = psutil.Process(process.pid)
        for name in ("dense", "moe"):
            assert complete(server, name).status_code == 200 and loaded(server) == [name]
            family = [parent, *parent.children()]
            assert sum(read_fields(Path(f"/proc/{p.pid}/status"))["VmHWM"] for p in family) <= ram
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            process.send_signal(signal.SIGTERM)
            assert b'"finish_reason":"length"' in response.read()
        assert process.wait(PATIENCE) == 0 and not any(map(is_alive, family))
