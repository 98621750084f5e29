"""Small random models of every architecture, with a byte-level tokenizer and a ChatML template.

    tiny = TinyModel(tmp_path, "qwen35moe")          # keywords override config.json's fields
    tiny.gguf, tiny.safetensors                      # one model, written on first use
    tiny.expected_logits(tokens)                     # from transformers, in float32

    quick_model(tmp_path, "qwen3moe", Encoding.Q4_K)  # any encoding; needs no torch

`mtp_num_hidden_layers=1` adds a multi-token predictor to the Qwen3.5 models.
"""

from functools import cached_property
from pathlib import Path

import numpy as np

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.quant_types import GROUPED_TYPES, QuantType
from headrace.models import build_model
from support.random_modules import quantization_config
from support.random_tensors import SCALED_TYPES, SCALINGS
from support.tiny_gguf import converted_tensors, write_gguf
from support.tiny_safetensors import encoded_entries, separate_experts, write_folder
from support.tiny_weights import CONFIGS, tiny_config, tiny_weights

WINDOWED = "gemma4", "gemma4-e", "gpt-oss", "flint"  # each has a class in families/windowed.py
ARCHITECTURES = (*CONFIGS, *WINDOWED)
MOE_ARCHITECTURES = (
    "qwen35moe", "qwen3next", "qwen4exp", "qwen3moe", "granitemoe", "mixtral", "deepseek2",
    "gemma4", "gpt-oss", "flint",
)  # fmt: skip
MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
CONTAINERS = ("gguf", "safetensors")


class TinyModel:
    """In a float encoding, both containers and transformers hold the same weights."""

    def __new__(cls, directory, architecture, *arguments, **options):
        from support.families.windowed import FAMILIES  # which derive from this class

        return super().__new__(FAMILIES.get(architecture, cls))

    def __init__(
        self,
        directory,
        architecture,
        quant_type=QuantType.F32,
        *,
        scaling=None,
        seed=0,
        **overrides,
    ):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.architecture = architecture
        self.quant_type = quant_type
        self.scaling = scaling
        self.name = "-".join(filter(None, [architecture, quant_type.name.lower(), scaling]))
        self.config = tiny_config(architecture, quant_type, **overrides)
        self.weights = tiny_weights(self.config, seed)
        if quant_type in GROUPED_TYPES:
            scaling = scaling or SCALINGS[quant_type][0]
            self.config["quantization_config"] = quantization_config(quant_type, scaling)

    @property
    def separate_weights(self):
        weights = separate_experts(self.weights)
        if self.architecture == "mixtral":
            for old, new in MIXTRAL_NAMES.items():
                weights = {name.replace(old, new): values for name, values in weights.items()}
        return weights

    @property
    def gguf_tensors(self):
        return converted_tensors(self.architecture, self.config, self.weights)

    def write_gguf(self, name, tensors=None, **options):
        path, tensors = self.directory / name, tensors or self.gguf_tensors
        return write_gguf(path, self.architecture, self.config, tensors, self.quant_type, **options)

    def write_safetensors(self, name, weights=None, shards=1):
        entries = encoded_entries(weights or self.weights, self.quant_type, self.scaling)
        return write_folder(self.directory / name, self.config, entries, shards)

    @cached_property
    def gguf(self):
        return self.write_gguf(f"{self.name}.gguf")

    @cached_property
    def safetensors(self):
        published_apart = self.architecture in ("qwen3moe", "mixtral", "deepseek2")
        weights = self.separate_weights if published_apart else self.weights
        return self.write_safetensors(self.name, weights)

    def path(self, container):
        return getattr(self, container)

    @cached_property
    def transformers(self):
        return load_transformers(self.safetensors)

    def expected_logits(self, tokens):
        return transformers_logits(self.transformers, tokens)


def quick_model(directory, architecture="qwen35moe", quant_type=QuantType.F32, **options):
    """The path of a GGUF file, or of a safetensors folder for the scaled types."""
    tiny = TinyModel(directory, architecture, quant_type, **options)
    return tiny.safetensors if quant_type in SCALED_TYPES else tiny.gguf


def load_model(path):
    return build_model(open_checkpoint(path))


def random_tokens(count, seed=0):
    """Ids of plain bytes, so none is a special token."""
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def load_transformers(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        use_kernels=False,  # beside a GPU it would fetch fused ones from the hub
    )
    assert not report["missing_keys"], report
    return model.eval()


def transformers_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()
