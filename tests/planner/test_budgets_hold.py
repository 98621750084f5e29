"""Real runs: the budget bounds the measured peak, and never changes an answer."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.engines import ask
from support.tiny_models import MOE_ARCHITECTURES, WINDOWED, load_model, quick_model, random_tokens

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.quant_types import QuantType
from headrace.engine import load, loading
from headrace.engine.requests import Request
from headrace.planner import EngineArgs, make_plan, probe_machine
from headrace.sizes import parse_size
from headrace.text import load_text

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_GGUF = os.environ.get("HEADRACE_GRANITE_Q4_K_M")

# A child's peak is read from a small parent, because Linux starts it at the parent's size.
MEASURED = """
import resource, subprocess, sys
code = subprocess.call([sys.executable, "-c", "from headrace.cli.main import main; main()",
                        *sys.argv[1:]])
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
sys.exit(code)
"""


def run(model, prompt, *options):
    command = [sys.executable, "-c", MEASURED, "run", model, "--device=cpu", "--json", *options]
    return subprocess.run(command, input=prompt, capture_output=True, text=True)


def fill_context(model, prompt, context, ram, *options):
    """Generates until the context is full. Returns the text and the peak resident bytes."""
    result = run(model, prompt, f"--context={context}", f"--ram={ram}", "--ignore-eos", *options)
    assert result.returncode == 0, result.stderr
    assert "filled the context" in result.stderr
    report, peak = result.stdout.splitlines()
    print(result.stderr, f"peak {int(peak) / 2**20:.0f} MiB")
    return json.loads(report)["text"], int(peak)


def least_budget(model, context, *options):
    refusal = run(model, "Hello", f"--context={context}", "--ram=1MiB", *options)
    return re.search(r"use --ram (\S+) or more", refusal.stderr)[1]


def test_the_smallest_budget_that_a_refusal_names_holds_with_a_full_context(tmp_path):
    sizes = {"hidden_size": 256, "num_experts": 128, "moe_intermediate_size": 256}
    model = quick_model(tmp_path, "qwen3moe", QuantType.F32, **sizes)
    least = least_budget(model, 256, "--raw")
    assert parse_size(least) < os.path.getsize(model)
    _, peak = fill_context(model, "a b c d e " * 24, 256, least, "--raw")
    assert peak <= parse_size(least)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ram"),
    [(GRANITE, "1GiB"), (GRANITE_GGUF, "500MiB"), (GRANITE_GGUF, None)],
    ids=["bf16", "q4_k_m", "q4_k_m-least"],
)
def test_granite_answers_within_its_budget_with_a_full_context(model, ram):
    if not model:
        pytest.skip("set HEADRACE_GRANITE_Q4_K_M to a file made by llama-quantize")
    text, prompt = load_text(open_checkpoint(model)), "What is the capital of France?"
    while len(text.chat.prompt([{"role": "user", "content": prompt}]).token_ids) < 2015:
        prompt = f"Day {len(prompt)} was calm. {prompt}"
    ram = ram or least_budget(model, 2048)
    answer, peak = fill_context(model, prompt, 2048, ram)
    assert "Paris" in answer
    assert peak <= parse_size(ram)


def logits_at_every_pool(path, tokens, monkeypatch, shares):
    """Prompt and decode logits, from the least slots (share 0) to all resident (share 1)."""
    engine_args = EngineArgs(device="cpu", exact=True, chunk=16, context=128, spare_states=4)
    machine = probe_machine(engine_args)
    monkeypatch.setattr(loading, "probe_machine", lambda _: machine)
    roomy = make_plan(load_model(path), machine, engine_args).ram
    least, most = roomy.least - (4 << 20), roomy.planned
    for share in shares:
        budget = least + int(share * (most - least))
        with load(open_checkpoint(path), replace(engine_args, ram=budget)) as engine:
            reply = ask(engine, Request(tokens, max_tokens=6, keep_logits=True))
            logits = np.vstack([engine.logits(tokens), *(token.logits for token in reply.tokens)])
            yield engine.plan.ram, logits


def check_identical(runs):
    accounts, logits = zip(*runs, strict=True)
    assert accounts[0].slot_bytes == accounts[0].footprint.least_slot_bytes
    assert accounts[-1].slot_bytes == accounts[-1].footprint.full_slot_bytes
    assert len({account.slot_bytes for account in accounts}) == len(accounts)
    assert np.isfinite(logits[0]).all() and logits[0].std() > 0
    assert all(each.tobytes() == logits[0].tobytes() for each in logits)


@pytest.mark.parametrize("architecture", MOE_ARCHITECTURES)
@pytest.mark.parametrize("quant_type", [QuantType.BF16, QuantType.Q4_K])
def test_logits_are_bit_identical_at_every_pool_size(
    tmp_path, monkeypatch, architecture, quant_type
):
    sizes = {"moe_intermediate_size": 768} if architecture == "qwen3moe" else {}
    if architecture in ("qwen4exp", *WINDOWED) and quant_type is QuantType.Q4_K:
        quant_type = QuantType.Q4_0  # as in the real ones, some rows are not whole blocks of 256
    path = quick_model(tmp_path, architecture, quant_type, **sizes)
    check_identical(logits_at_every_pool(path, random_tokens(50), monkeypatch, (0, 0.3, 0.7, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("model", [GRANITE, GRANITE_GGUF], ids=["bf16", "q4_k_m"])
def test_granites_logits_are_bit_identical_at_every_pool_size(monkeypatch, model):
    if not model:
        pytest.skip("set HEADRACE_GRANITE_Q4_K_M to a file made by llama-quantize")
    tokens = load_text(open_checkpoint(model)).tokenizer.encode(
        "The mill race feeds the wheel. " * 3
    )
    check_identical(logits_at_every_pool(model, tokens, monkeypatch, (0, 0.3, 1)))
