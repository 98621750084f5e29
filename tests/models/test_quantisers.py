"""Checkpoints made by the quantisers themselves, against their own dequantised weights.

pip install compressed-tensors auto-round nvidia-modelopt
pytest -m slow tests/models/test_quantisers.py
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.forward import cpu_logits, logit_error, reference_logits
from support.quantisers import auto_round_pack, compress, modelopt_dequantised
from support.tiny_models import (
    TinyModel,
    load_model,
    load_transformers,
    random_tokens,
    transformers_logits,
)
from support.tiny_safetensors import QUANTISED, separate_experts

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.quant_types import QuantType
from headrace.checkpoint.values import read_floats

pytestmark = pytest.mark.slow
TOKENS = random_tokens(64)


def assert_matches(folder, expected, encodings, tolerance):
    model = load_model(folder)
    linears = [linear for op in model.stages()[0].ops for linear in op.linears]
    assert {linear.weight.quant_type for linear in linears} >= encodings
    assert logit_error(reference_logits(model, TOKENS), expected) < tolerance
    assert logit_error(cpu_logits(model, TOKENS), expected) < 0.03


def assert_reads_back(tiny, stored, dequantised, recipe, quant_type, rounding):
    from safetensors.torch import save_file

    dequantised = {name: values.float().numpy() for name, values in dequantised.items()}
    plain = tiny.write_safetensors("dequantised", dequantised)
    save_file(stored, tiny.safetensors / "model.safetensors")
    config = tiny.config | {"quantization_config": recipe}
    (tiny.safetensors / "config.json").write_text(json.dumps(config))
    for name, tensor in open_checkpoint(tiny.safetensors).tensors.items():
        np.testing.assert_allclose(read_floats(tensor), dequantised[name], rtol=rounding)
    expected = transformers_logits(load_transformers(plain), TOKENS)
    assert_matches(tiny.safetensors, expected, {quant_type}, 5e-4 + rounding)


PRESETS = {
    "NVFP4A16": QuantType.NVFP4,
    "NVFP4": QuantType.NVFP4,
    "FP8": QuantType.FP8,
    "FP8_DYNAMIC": QuantType.FP8,
    "FP8_BLOCK": QuantType.FP8,
    "MXFP8A16": QuantType.FP8,
    "MXFP4A16": QuantType.FP4,
    "W4A16": QuantType.INT4,
    "W4A16_ASYM": QuantType.INT4,
    "W8A16": QuantType.UINT8,
    "W8A8": QuantType.INT8,
}
WHOLE_GROUPS = {
    "qwen35": {"intermediate_size": 256, "linear_num_value_heads": 8},
    "qwen3moe": {"moe_intermediate_size": 128},
}


@pytest.mark.parametrize("architecture", WHOLE_GROUPS)
@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(architecture, preset, tmp_path):
    quantization = pytest.importorskip("compressed_tensors.quantization")

    tiny = TinyModel(tmp_path, architecture, **WHOLE_GROUPS[architecture])
    files = compress(separate_experts(tiny.weights), preset, QUANTISED.search)
    recipe = quantization.QuantizationConfig(config_groups={preset: ["Linear"]})
    rounding = 2**-8 if "FP4" in preset or "MX" in preset else 1e-6  # the package's own, to BF16
    assert_reads_back(tiny, *files, recipe.model_dump(mode="json"), PRESETS[preset], rounding)


@pytest.mark.parametrize(
    ("layout", "quant_type"),
    [
        ("auto_round:auto_awq", QuantType.AWQ4),
        ("auto_round:auto_gptq", QuantType.GPTQ4),
        ("auto_round:auto_gptq", QuantType.GPTQ8),
        ("auto_round", QuantType.GPTQ4),
    ],
)
def test_auto_round(layout, quant_type, tmp_path):
    pytest.importorskip("auto_round")
    tiny = TinyModel(tmp_path, "qwen3moe", **WHOLE_GROUPS["qwen3moe"])
    weights = separate_experts(tiny.weights)
    files = auto_round_pack(weights, layout, quant_type.bits, QUANTISED.search)
    recipe = {"quant_method": "auto-round", "packing_format": layout}
    assert_reads_back(tiny, *files, recipe, quant_type, 1e-6)


@pytest.mark.parametrize(
    ("architecture", "recipe", "encodings"),
    [
        ("qwen35", "NVFP4_DEFAULT_CFG", {QuantType.NVFP4}),
        ("qwen3moe", "NVFP4_DEFAULT_CFG", {QuantType.NVFP4}),
        ("qwen35moe", "NVFP4_DEFAULT_CFG", {QuantType.NVFP4}),
        ("qwen35", "FP8_DEFAULT_CFG", {QuantType.FP8}),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG", {QuantType.FP8}),
        ("llama", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", {QuantType.FP8}),
    ],
)
def test_modelopt(architecture, recipe, encodings, tmp_path):
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from safetensors.torch import load_file

    tiny, exported = TinyModel(tmp_path, architecture), tmp_path / "exported"
    config = getattr(quantization, recipe)
    quantization.quantize(
        tiny.transformers, config, lambda model: transformers_logits(model, TOKENS)
    )
    export_hf_checkpoint(tiny.transformers, export_dir=exported)

    dequantised = modelopt_dequantised(load_file(exported / "model.safetensors"))
    for name, tensor in open_checkpoint(exported).tensors.items():
        np.testing.assert_allclose(read_floats(tensor), dequantised[name], rtol=1e-6)
    plain = tiny.write_safetensors("dequantised", dequantised)
    assert_matches(exported, transformers_logits(load_transformers(plain), TOKENS), encodings, 5e-4)


def test_real_granite_with_nvfp4_experts(tmp_path):
    pytest.importorskip("compressed_tensors")
    import torch
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer

    source = open_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct").folder
    stored, plain = {}, {}
    for name, values in load_file(source / "model.safetensors").items():
        if values.ndim < 3:
            stored[name] = plain[name] = values
            continue
        experts = separate_experts({name: values.float().numpy()})
        packed, dequantised = compress(experts, "NVFP4A16", QUANTISED.search)
        stored |= packed
        plain[name] = torch.cat(list(dequantised.values())).reshape(values.shape)
    for name, tensors in {"nvfp4": stored, "plain": plain}.items():
        shutil.copytree(source, tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, tmp_path / name / "model.safetensors", {"format": "pt"})
        tensors.clear()

    text = (Path(__file__).parents[2] / "benchmarks/quality/prose.txt").read_text()
    tokens = Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids[:256]
    expected = transformers_logits(load_transformers(tmp_path / "plain"), tokens)
    logits = cpu_logits(load_model(tmp_path / "nvfp4"), tokens, slots="half")
    ours, theirs = (torch.from_numpy(x).double().log_softmax(-1) for x in (logits, expected))
    divergence = torch.kl_div(ours, theirs, log_target=True).sum(-1).mean().item()
    print(f"mean KL from the dequantised model: {divergence:.5f}")
    assert divergence < 0.005
