"""LoRA adapters of tiny models: made by peft, and as llama.cpp's converter writes them."""

import copy
import json
import re

import gguf
import numpy as np

from headrace.checkpoint import open_checkpoint
from headrace.checkpoint.quant_types import QuantType
from headrace.models import build_model
from support.tiny_gguf import GGUF_NAMES, converted_tensors
from support.tiny_safetensors import float_entry, write_entries

# Every dense linear layer that can be adapted.
DENSE = (
    r".*(attn\.\w*proj\w*|(mlp|shared_expert)\.\w+_proj"
    r"|shared_expert_gate|lm_head)"
)


def peft_adapter(tiny, name="adapter", dtype=None, **settings):
    """The adapter's folder, and the model with it applied."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": DENSE} | settings
    model = get_peft_model(copy.deepcopy(tiny.transformers), LoraConfig(**settings)).eval()
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(std=0.15)
        if dtype and "lora_" in key:
            parameter.data = parameter.data.to(dtype)
    model.save_pretrained(tiny.directory / name)
    return tiny.directory / name, model.float()


def gguf_adapter(tiny, folder, architecture=None):
    """The converter moves B's rows as it does the matrix's, and A's columns likewise."""
    from safetensors.numpy import load_file

    path = folder.with_suffix(".gguf")
    own = GGUF_NAMES.get(tiny.architecture, tiny.architecture)
    writer = gguf.GGUFWriter(path, architecture or own)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32("adapter.lora.alpha", alpha)
    halves = load_file(folder / "adapter_model.safetensors")
    for key in (key for key in halves if "lora_A" in key):
        a, b = halves[key], halves[key.replace("lora_A", "lora_B")]
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        places = np.arange(len(b) * a.shape[1]).reshape(len(b), -1)
        converted = converted_tensors(tiny.architecture, tiny.config, {name: places})
        name, moved = next(iter(converted.items()))
        rows, columns = np.divmod(moved.reshape(places.shape), a.shape[1])
        writer.add_tensor(f"{name}.lora_a", np.ascontiguousarray(a[:, columns[0]]))
        writer.add_tensor(f"{name}.lora_b", b[rows[:, 0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def adapted_model(base, adapter):
    return build_model(open_checkpoint(base, lora=str(adapter)))


def random_adapter(tiny, rank=3):
    """The folder of an adapter of every dense layer, made without peft or torch."""
    rng, entries = np.random.default_rng(0), {}
    for name, values in tiny.weights.items():
        if re.fullmatch(DENSE, module := name.removesuffix(".weight")):
            shapes = {"A": (rank, values.shape[1]), "B": (len(values), rank)}
            for half, shape in shapes.items():
                entry = float_entry(rng.normal(0, 0.1, shape), QuantType.BF16)
                entries[f"base_model.model.{module}.lora_{half}.weight"] = entry
    (folder := tiny.directory / "random-adapter").mkdir()
    write_entries(folder / "adapter_model.safetensors", entries)
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 2 * rank}))
    return folder
