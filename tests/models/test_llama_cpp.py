"""GGUF files written by llama.cpp's own converter, and its MTP block as a second reference.

    LLAMA_CPP_CONVERTER=path/to/convert_hf_to_gguf.py LLAMA_CPP_PYTHON=path/to/python \\
        pytest -m slow tests/models/test_llama_cpp.py

The converter needs sentencepiece, and that Python needs llama-cpp-python.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.families.deepseek import GLM, V2_LITE, expected_mtp_logits
from support.forward import cpu_logits, logit_error, reference_logits
from support.predictor import expected_predictor_logits, reference_predictor_logits
from support.tiny_models import WINDOWED, TinyModel, load_model, random_tokens
from support.tiny_weights import CONFIGS
from support.vision import MOST_TOKENS, SeeingModel, picture, reply_to

from headrace.checkpoint import open_checkpoint
from headrace.engine import load
from headrace.planner import EngineArgs

CONVERTER = os.environ.get("LLAMA_CPP_CONVERTER")
PEER = os.environ.get("LLAMA_CPP_PYTHON")
DONOR = "ibm-granite/granite-3.1-1b-a400m-instruct"
WITH_MTP = "qwen35", "qwen3next", "qwen4"
TOKENS = random_tokens(80)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CONVERTER, reason="LLAMA_CPP_CONVERTER is not set"),
]


@pytest.fixture(scope="module", params=CONFIGS)
def tiny(request, tmp_path_factory):
    # The converter only takes tokenizers that it knows.
    donor = open_checkpoint(DONOR)
    options = {"vocab_size": donor.config["vocab_size"]}
    if request.param.startswith(WITH_MTP):
        options |= {"mtp_num_hidden_layers": 1, "rope_parameters": {"mrope_section": [3, 3, 2]}}
    if request.param == "gemma3":  # the converter drops the pattern, and llama.cpp assumes this
        options |= {"sliding_window_pattern": 6, "num_hidden_layers": 6}
    tiny = TinyModel(tmp_path_factory.mktemp(request.param), request.param, **options)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(donor.folder / name, tiny.safetensors / name)
    return tiny


@pytest.fixture(scope="module")
def converted(tiny):
    return convert(tiny)


def convert(tiny, *options, name="converted"):
    command = [sys.executable, CONVERTER, tiny.safetensors, "--outtype", "f32", *options]
    command += ["--outfile", tiny.directory / f"{name}.gguf", "--split-max-tensors", "20"]
    subprocess.run(command, check=True)
    return min(tiny.directory.glob(f"{name}*.gguf"))


def test_converted_model_matches_transformers(tiny, converted):
    model, expected = load_model(converted), tiny.expected_logits(TOKENS)
    assert logit_error(reference_logits(model, TOKENS), expected) < 5e-4
    assert logit_error(cpu_logits(model, TOKENS), expected) < 5e-3
    if tiny.architecture.startswith(WITH_MTP):
        guesses = reference_predictor_logits(model, TOKENS)
        assert logit_error(guesses, expected_predictor_logits(tiny, TOKENS)) < 5e-4


@pytest.mark.parametrize("tiny", ["qwen4exp"], indirect=True)
def test_an_mtp_block_that_is_converted_apart(tiny):
    convert(tiny, "--mtp", name="mtp-apart")
    guesses = reference_predictor_logits(
        load_model(convert(tiny, "--no-mtp", name="trunk")), TOKENS
    )
    assert logit_error(guesses, expected_predictor_logits(tiny, TOKENS)) < 5e-4


@pytest.mark.parametrize("architecture", ["qwen35moe", "qwen4exp"])
def test_a_converted_projector(tmp_path, architecture):
    seeing, path = SeeingModel(tmp_path, architecture), tmp_path / "mmproj-F32.gguf"
    colours = dict.fromkeys(("image_mean", "image_std"), [0.5] * 3)
    (seeing.safetensors / "preprocessor_config.json").write_text(json.dumps(colours))
    path.unlink()
    command = [sys.executable, CONVERTER, seeing.safetensors, "--mmproj", "--outtype", "f32"]
    subprocess.run([*command, "--outfile", path], check=True)
    args = EngineArgs("cpu", threads=1, context=256, image_tokens=MOST_TOKENS)
    with load(open_checkpoint(seeing.gguf), args) as engine:
        assert seeing.error(reply_to(engine, picture()), picture()) < 5e-3


@pytest.mark.parametrize("overrides", [GLM, V2_LITE], ids=["glm", "v2"])
def test_deepseeks_relatives(tmp_path, overrides):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(open_checkpoint(DONOR).folder)
    tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"], True)
    tiny = TinyModel(tmp_path, "deepseek2", vocab_size=len(tokenizer), **overrides)
    tokenizer.save_pretrained(tiny.safetensors)
    model = load_model(convert(tiny))
    assert model.notes == ()
    assert logit_error(reference_logits(model, TOKENS), tiny.expected_logits(TOKENS)) < 5e-4
    if overrides is GLM:
        guesses = reference_predictor_logits(model, TOKENS)
        assert logit_error(guesses, expected_mtp_logits(tiny, TOKENS)) < 5e-4


# Gemma 4's converter takes no tokenizer but its own.
WITHOUT_VOCABULARY = """
import os, runpy, sys
del sys.argv[0]
sys.path[:0] = [folder := os.path.dirname(sys.argv[0]), os.path.join(folder, "gguf-py")]
from conversion import flint, gemma, gpt_oss
for model in flint.FlintModel, gemma.Gemma4Model, gpt_oss.GptOssModel:
    model.set_vocab = lambda self: None
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("name", WINDOWED)
def test_converted_windowed_model_matches_transformers(name, tmp_path):
    tiny, path = TinyModel(tmp_path, name), tmp_path / "converted.gguf"
    command = [sys.executable, "-c", WITHOUT_VOCABULARY, CONVERTER, tiny.safetensors]
    subprocess.run([*command, "--outtype", "f32", "--outfile", path], check=True)
    model, expected = load_model(path), tiny.expected_logits(TOKENS)
    assert not model.notes
    assert logit_error(reference_logits(model, TOKENS), expected) < 5e-4
    bound = 0.02 if name == "gpt-oss" else 5e-3  # which stays in MXFP4
    assert logit_error(cpu_logits(model, TOKENS), expected) < bound


@pytest.mark.skipif(not PEER, reason="LLAMA_CPP_PYTHON is not set")
@pytest.mark.parametrize("tiny", ["qwen35moe", "qwen35"], indirect=True)
def test_the_mtp_block_matches_llama_cpp(converted, tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/llama/logits.py"
    tokens, logits = tmp_path / "tokens.npy", tmp_path / "logits.npy"
    np.save(tokens, TOKENS)
    subprocess.run([PEER, script, converted, tokens, logits, "--mtp"], check=True)
    error = logit_error(reference_predictor_logits(load_model(converted), TOKENS), np.load(logits))
    print(f"median relative error against llama.cpp: {error:.5f}")
    assert error < 5e-4
