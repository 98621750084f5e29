"""`headrace serve` itself: what it says, how it stops, and its prompt cache on a hybrid model."""

import json
import random
import re
import signal
import socket
from pathlib import Path

import pytest
from support.chat_models import TEMPLATES
from support.serving import PATIENCE, serve_command
from support.tiny_models import quick_model

from headrace.cli.main import main

CPU = ["--device", "cpu", "--threads", 1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    lean = {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32}
    lean["max_position_embeddings"] = 8192
    return quick_model(tmp_path_factory.mktemp("hybrid"), chat_template=TEMPLATES["xml"], **lean)


def test_it_warns_of_a_small_context_and_sigterm_lets_a_reply_finish(model, tmp_path):
    log = tmp_path / "log"
    with serve_command(log, model, *CPU, "--context", 2048) as (process, server):
        assert server.url.startswith("http://127.0.0.1:")
        assert "the context is 2,048 tokens" in log.read_text()
        body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            process.send_signal(signal.SIGTERM)
            *_, last, done = lines
        assert done == "data: [DONE]"
        assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 2000
        assert process.wait(PATIENCE) == 0 and "Traceback" not in log.read_text()


def test_a_follow_up_costs_its_last_exchange_and_scores_as_a_cold_start_does(model, tmp_path):
    draw = random.Random(0)

    def turn(role, length):
        return {"role": role, "content": "".join(draw.choices("abcdefghij", k=length))}

    def ask(messages, **more):
        body = {"messages": messages, "max_tokens": 8, "temperature": 0, "top_logprobs": 5}
        answer = server.chat(**body, ignore_eos=True, **more).json()
        usage, scores = answer["usage"], answer["choices"][0]["logprobs"]["content"]
        computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        return computed, [top["logprob"] for score in scores for top in score["top_logprobs"]]

    history = [turn("system", 2000), *(turn(role, 400) for role in ["user", "assistant"] * 3)]
    follow_up = [*history, turn("user", 50)]
    with serve_command(tmp_path / "log", model, *CPU, "--context", 8192) as (_, server):
        opening, _ = ask(history[:-1])  # with reasoning, which the follow-up's history omits
        warm, warm_scores = ask(follow_up, enable_thinking=False)
        cold, cold_scores = ask(follow_up, enable_thinking=False, cache_prompt=False)
    gap = max(abs(ours - theirs) for ours, theirs in zip(warm_scores, cold_scores, strict=True))
    print(f"computed {warm} of {cold} tokens; logprobs differ by at most {gap:.2g}")
    assert cold > opening > 4000 and warm <= 400 + 50 + 64
    assert gap < 0.01


def test_the_documented_unit_serves_and_its_log_has_a_level(model, tmp_path):
    page = (Path(__file__).parents[2] / "docs/server.md").read_text()
    line = re.search(r"^ExecStart=\S+/headrace serve (.*)", page, re.MULTILINE)[1]
    line = line.replace("/etc/headrace", str(tmp_path)).replace("%d", str(tmp_path))
    (tmp_path / "keys").write_text("key\n")
    (tmp_path / "models.toml").write_text(f'[[models]]\nmodel = "{model}"\ncontext = 256\n')
    options = *line.replace("24GiB", "1GiB").split(), *CPU, "--log-level", "warning"
    with serve_command(log := tmp_path / "log", *options) as (process, server):
        assert server.chat(max_tokens=1).status_code == 401
        server.http.headers["x-api-key"] = "key"
        assert server.chat(max_tokens=1, invented=1).status_code == 200
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0
    assert "invented" in log.read_text() and "prompt tokens" not in log.read_text()


def test_a_port_in_use_is_named_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as holder, pytest.raises(SystemExit) as stopped:
        main(["serve", "absent.gguf", "--port", str(holder.getsockname()[1])])
    assert stopped.value.code == 1 and "Give another --port" in capsys.readouterr().err
