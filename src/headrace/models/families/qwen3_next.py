"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5 with the delta nets' inputs grouped by key head."""

import numpy as np

from headrace.layers.elementwise import Reorder
from headrace.layers.ops import GatedDeltaNet, MergedLinear
from headrace.layers.values import Value
from headrace.models.config import Key
from headrace.models.families.qwen35 import QKV, QKV_GATE, Qwen35, Z
from headrace.models.loader import Name, WeightLoader

QKVZ = Name("ssm_in", "in_proj_qkvz")  # llama.cpp's converter now splits it


class Qwen3Next(Qwen35):
    gguf_names = ("qwen3next",)
    model_types = ("qwen3_next",)
    ignored = (*Qwen35.ignored, "decoder_sparse_step")
    tiles_heads = False
    image_problem = "Qwen3-Next reads only text."

    def renormalises(self) -> bool:
        return bool(self.config.get(Key("norm_topk_prob"), True))

    def delta_inputs(self, w: WeightLoader, net: GatedDeltaNet, x: Value) -> Value:
        def ungrouped(first: int, *widths: int) -> list[np.ndarray]:
            columns = first + np.arange(net.key_heads * sum(widths)).reshape(net.key_heads, -1)
            return [part.ravel() for part in np.split(columns, np.cumsum(widths)[:-1], axis=1)]

        share, width = net.value_heads // net.key_heads, net.channels + net.width()
        if self.is_gguf and not w.has(QKVZ.dot("weight")):
            parts = w.linears({QKV: net.channels, Z: net.width()}, x.width, fused=QKV_GATE)
            order = [np.arange(width)]
        else:
            parts = [w.linear(QKVZ, width, x.width)]
            order = ungrouped(0, *2 * [net.key_dim], *2 * [share * net.value_dim])
        parts.append(w.linear(Name("ssm_ba", "in_proj_ba"), 2 * net.value_heads, x.width))
        b, a = ungrouped(width, share, share)
        return Reorder(np.concatenate([*order, a, b]))(MergedLinear(tuple(parts))(x))
