"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from headrace.layers.values import Value
from headrace.models.decoder import Decoder
from headrace.models.loader import WeightLoader
from headrace.models.parts import ATTENTION_NORM, MLP_NORM, attention, mlp


class Qwen2(Decoder):
    gguf_names = ("qwen2",)
    model_types = ("qwen2",)
    ignored = ("sliding_window", "max_window_layers", "layer_types")  # without use_sliding_window

    def layer(self, w: WeightLoader, h: Value) -> Value:
        h += attention(self, w, self.norm(w, ATTENTION_NORM)(h), qkv_bias=True)
        return h + mlp(self, w)(self.norm(w, MLP_NORM)(h))
