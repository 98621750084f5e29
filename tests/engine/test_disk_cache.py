"""The prompt cache on disk. Each `answer` loads the model anew."""

import errno
import os
import shutil
import stat
from dataclasses import replace

import numpy as np
import pytest
from support.engines import ask
from support.tiny_models import quick_model, random_tokens

from headrace.checkpoint import open_checkpoint
from headrace.engine import load
from headrace.engine.requests import Request
from headrace.errors import RequestError
from headrace.planner import EngineArgs

PROMPT = random_tokens(300)


@pytest.fixture(scope="module", params=["qwen35moe", "granitemoe"])
def model(request, tmp_path_factory):
    return quick_model(tmp_path_factory.mktemp("model"), request.param, num_hidden_layers=2)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prompts"


def opened(model, folder, **options):
    engine_args = EngineArgs(device="cpu", threads=1, context=512, prompt_cache=folder)
    return load(open_checkpoint(model), replace(engine_args, **options))


def answer(model, folder, prompt=PROMPT, salt="", reuse=True, **options):
    """How many tokens were cached, and the reply's logits."""
    request = Request(prompt, max_tokens=3, keep_logits=True, cache_salt=salt, reuse=reuse)
    with opened(model, folder, **options) as engine:
        reply = ask(engine, request)
    return reply.stats.cached_tokens, np.stack([token.logits for token in reply.tokens])


def files(folder):
    return sorted(folder.glob("headrace-*/*"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
@pytest.mark.parametrize("length", [300, 257])
def test_a_prompt_comes_back_with_the_same_logits(model, folder, kv_type, length):
    cold, warm = (answer(model, folder, PROMPT[:length], kv_type=kv_type) for _ in range(2))
    assert (cold[0], warm[0]) == (0, length - 1)
    np.testing.assert_array_equal(warm[1], cold[1])


@pytest.mark.slow
def test_so_does_an_agents_prompt_of_30_000_tokens(tmp_path, folder):
    lean = {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32}
    model = quick_model(tmp_path, "qwen35moe", max_position_embeddings=32_768, **lean)
    cold, warm = (answer(model, folder, random_tokens(30_000), context=32_768) for _ in range(2))
    assert (cold[0], warm[0]) == (0, 29_999)
    np.testing.assert_array_equal(warm[1], cold[1])


def test_a_longer_prompt_goes_on_from_a_stored_one(model, folder):
    answer(model, folder, PROMPT[:200])
    cached, logits = answer(model, folder)
    assert cached == 199
    np.testing.assert_allclose(logits, answer(model, None)[1], atol=0.01)


def test_a_prompt_that_memory_has_dropped_comes_back(model, folder):
    answer(model, folder)
    with opened(model, folder) as engine:
        prompts = PROMPT, random_tokens(400, seed=1), PROMPT
        replies = [ask(engine, Request(prompt, max_tokens=3)) for prompt in prompts]
    assert [reply.stats.cached_tokens for reply in replies] == [299, 0, 299]
    assert replies[0].ids == replies[2].ids


def test_nothing_is_taken_from_other_weights_settings_or_salts(model, folder, tmp_path):
    model = shutil.copy2(model, tmp_path)
    answer(model, folder)
    assert answer(model, folder, kv_type="q8")[0] == answer(model, folder, salt="b")[0] == 0
    assert answer(model, folder)[0] == 299
    before = os.stat(model)
    with open(model, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(model, folder)[0] == 0


def test_a_request_without_reuse_leaves_no_file(model, folder):
    answer(model, folder, reuse=False)
    assert files(folder) == []


DAMAGE = {
    "flipped": lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "cut": lambda data, other: data[: len(data) // 2],
    "empty": lambda data, other: b"",
    "swapped": lambda data, other: other,
    "newer": lambda data, other: data[:8] + b"\x02" + data[9:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("which", [2, -1])
def test_a_damaged_file_costs_only_a_recomputation(model, folder, damage, which):
    _, expected = answer(model, folder)
    victim, other = files(folder)[which], files(folder)[0]
    victim.write_bytes(DAMAGE[damage](victim.read_bytes(), other.read_bytes()))
    cached, logits = answer(model, folder)
    assert cached < 299
    np.testing.assert_allclose(logits, expected, atol=0.01)
    assert answer(model, folder)[0] == 299


def test_a_full_disk_costs_only_a_recomputation(model, folder, monkeypatch, caplog):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", full)
        _, expected = answer(model, folder)
    assert files(folder) == [] and caplog.text.count("No space left") == 1
    np.testing.assert_array_equal(answer(model, folder)[1], expected)


def test_the_limit_holds_and_the_oldest_goes_first(model, folder):
    old, favourite, new = (random_tokens(300, seed) for seed in range(3))
    answer(model, folder, favourite)
    limit = int(2.1 * sum(path.stat().st_size for path in files(folder)))
    (folder / "notes.txt").write_bytes(bytes(limit))
    (files(folder)[0].parent / "left-by-a-kill.partial").write_bytes(bytes(limit // 4))
    for prompt in old, favourite, new:
        answer(model, folder, prompt, prompt_cache_size=limit)
        assert sum(path.stat().st_size for path in files(folder)) <= limit
    assert answer(model, folder, favourite)[0] == answer(model, folder, new)[0] == 299
    assert answer(model, folder, old)[0] < 128
    answer(model, folder, prompt_cache_size=1)
    assert files(folder) == [] and (folder / "notes.txt").exists()


def test_the_files_are_private_and_a_bad_folder_is_named(model, folder):
    answer(model, folder)
    paths = files(folder)[0].parent, *files(folder)
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    with pytest.raises(RequestError, match=r"prompt cache cannot be kept in .*gguf"):
        opened(model, model)
