"""Llama, and the models that share its layout, such as SmolLM2."""

from headrace.layers.ops import RoPE
from headrace.layers.values import Value
from headrace.models.decoder import Decoder
from headrace.models.loader import WeightLoader
from headrace.models.parts import ATTENTION_NORM, MLP_NORM, attention, mlp
from headrace.models.rope import rope


def llama_rope(model: Decoder, head_dim: int) -> RoPE:
    """llama.cpp's converter reorders the query and key rows so that pairs are neighbours."""
    return rope(model, head_dim, interleaved=model.is_gguf)


class Llama(Decoder):
    gguf_names = ("llama",)
    model_types = ("llama",)
    ignored = ("is_llama_config",)

    def layer(self, w: WeightLoader, h: Value) -> Value:
        h += attention(self, w, self.norm(w, ATTENTION_NORM)(h), rope=llama_rope)
        return h + mlp(self, w)(self.norm(w, MLP_NORM)(h))
