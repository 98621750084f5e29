import json
import shutil

import numpy as np
import pytest
from support.tiny_models import TinyModel

from headrace import LLM
from headrace.cli.main import main
from headrace.measure.perplexity import cut_windows

TEXT = "The mill stands below the weir, and grinds the corn of three parishes. " * 2
CPU = {"device": "cpu", "threads": 1, "quiet": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [TinyModel(tmp_path_factory.mktemp("m"), "qwen3moe", seed=n).gguf for n in range(2)]


@pytest.fixture
def perplexity(models, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(*more, text=TEXT):
        (tmp_path / "text").write_text(text)
        options = "--window", 64, "--device", "cpu", "--threads", 1
        with pytest.raises(SystemExit):
            main(list(map(str, ["perplexity", models[0], tmp_path / "text", *options, *more])))
        return capsys.readouterr()

    return run


def distributions(model):
    """Of the last 31 tokens of each of the text's two windows, and those tokens."""
    with LLM(model, **CPU) as llm:
        windows = np.reshape(llm.tokenize(TEXT)[:128], (2, 64))
        logits = np.concatenate([llm.logits(ids.tolist())[32:63] for ids in windows])
    weights = np.exp(logits.astype(np.float64))
    return weights / weights.sum(axis=1, keepdims=True), windows[:, 33:].ravel()


def test_the_figures_follow_from_the_logits(perplexity, models, tmp_path):
    (ours, tokens), (theirs, _) = map(distributions, models)
    result = json.loads(perplexity("--against", models[1], "--json").out)
    for found, expected in (result, ours), (result["against"], theirs):
        losses = -np.log(expected[np.arange(62), tokens])
        assert found["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-4)
        assert found["error"] == pytest.approx(found["perplexity"] * losses.std() / 61**0.5, 1e-3)
    divergences = (theirs * np.log(theirs / ours)).sum(axis=1)
    assert result["against"]["mean_kl"] == pytest.approx(divergences.mean(), rel=1e-3)
    assert result["against"]["same_top_token"] == np.mean(ours.argmax(1) == theirs.argmax(1))
    assert result["tokens"] == 62 and not list((tmp_path / "cache/headrace").iterdir())
    assert f"{result['perplexity']:.3f} ± " in perplexity().out


def test_a_model_does_not_diverge_from_itself(perplexity, models):
    result = json.loads(perplexity("--against", models[0], "--max-windows", 1, "--json").out)
    assert result["tokens"] == 31 and result["against"]["same_top_token"] == 1
    assert result["against"]["p99_kl"] < 1e-7


def test_each_window_starts_with_bos_and_a_short_text_is_one_window():
    assert cut_windows(range(1, 8), 3, bos=0).tolist() == [[0, 2, 3], [0, 5, 6]]
    assert cut_windows([1, 2], 3, bos=None).tolist() == [[1, 2]]


def test_what_cannot_be_measured_is_refused(perplexity, models, tmp_path, monkeypatch):
    assert "has 2 tokens" in perplexity(text="Hi").err
    wider = TinyModel(tmp_path, "qwen3moe", vocab_size=512).gguf
    assert "different vocabularies" in perplexity("--against", wider).err
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "--max-windows" in perplexity("--against", models[1]).err
