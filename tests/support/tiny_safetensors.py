"""Writing a tiny model as a safetensors folder, without torch."""

import json
import re
from functools import partial

import numpy as np

from headrace.checkpoint.quant_types import GROUPED_TYPES, QuantType
from support import tiny_vocabulary
from support.random_modules import random_module
from support.random_tensors import SCALED_TYPES, SCALINGS, float_entry, random_scaled

QUANTISED = re.compile(r"(_proj|_qkv|_z|lm_head)\.weight$")


def separate_experts(weights):
    """One tensor for each matrix of each expert, as Qwen3 and quantised checkpoints have."""
    separate = {}
    for name, values in weights.items():
        if values.ndim < 3 or "conv1d" in name:
            separate[name] = values
            continue
        owner = re.match(r".*(mlp|block_sparse_moe)", name)[0]
        fused = name.endswith(("gate_up_proj", "input_linear.weight"))
        parts = ("gate", "up") if fused else ("down",)
        for expert, matrix in enumerate(values):
            for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
                separate[f"{owner}.experts.{expert}.{part}_proj.weight"] = rows
    return separate


def scaled_entries(name, values, quant_type, scaling, rng):
    """Named as the quantiser that uses this scaling would."""
    if scaling == "mx" or quant_type in GROUPED_TYPES:
        halves = partial(float_entry, quant_type=QuantType.F16)
        entries = random_module(*values.shape, quant_type, scaling, values.std(), rng, halves)
        return {name.removesuffix("weight") + end: entry for end, entry in entries.items()}
    codes, scales, factor = random_scaled(*values.shape, quant_type, scaling, values.std(), rng)
    if quant_type is QuantType.FP8:
        suffix = "_scale_inv" if scaling == "block" else "_scale"
        scale = float_entry(factor) if scales is None else float_entry(scales, QuantType.BF16)
        return {name: ("F8_E4M3", codes.shape, codes), name + suffix: scale}
    packed, module = ("U8", codes.shape, codes), name.removesuffix("weight")
    entries = {f"{name}_scale": ("F8_E4M3", scales.shape, scales)}
    if scaling == "divide":
        entries[f"{module}input_global_scale"] = float_entry([3.0])
        return entries | {f"{name}_packed": packed, f"{name}_global_scale": float_entry([factor])}
    entries[f"{module}input_scale"] = float_entry(3.0)
    return entries | {name: packed, f"{name}_scale_2": float_entry(factor)}


def encoded_entries(weights, quant_type=QuantType.F32, scaling=None):
    """Name to (dtype, shape, bytes). Scaled types redraw the projections, at the same size."""
    if quant_type not in SCALED_TYPES:
        return {name: float_entry(values, quant_type) for name, values in weights.items()}
    entries, rng = {}, np.random.default_rng(len(weights))
    for name, values in separate_experts(weights).items():
        if QUANTISED.search(name):
            entries |= scaled_entries(
                name, values, quant_type, scaling or SCALINGS[quant_type][0], rng
            )
        else:
            entries[name] = float_entry(values, QuantType.BF16)
    return entries


def write_entries(path, entries):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape, data) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + data.nbytes]}
        end += data.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = b"".join(data.tobytes() for _, _, data in entries.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_folder(folder, config, entries, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tiny_vocabulary.add_to_folder(folder, config.get("text_config", config))
    if shards == 1:
        write_entries(folder / "model.safetensors", entries)
        return folder
    files = [f"model-{number + 1:05}-of-{shards:05}.safetensors" for number in range(shards)]
    homes = {name: files[position % shards] for position, name in enumerate(entries)}
    for file in files:
        write_entries(folder / file, {name: entries[name] for name in homes if homes[name] == file})
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return folder
