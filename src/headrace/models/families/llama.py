"""Llama, and the models that share its layout, such as SmolLM2."""

from headrace.layers.values import Value
from headrace.models.decoder import Decoder
from headrace.models.loader import WeightLoader
from headrace.models.parts import ATTENTION_NORM, MLP_NORM, attention, mlp


class Llama(Decoder):
    gguf_names = ("llama",)
    model_types = ("llama",)
    ignored = ("is_llama_config",)
    pairs_rope_rows = True

    def layer(self, w: WeightLoader, h: Value) -> Value:
        h += attention(self, w, self.norm(w, ATTENTION_NORM)(h))
        return h + mlp(self, w)(self.norm(w, MLP_NORM)(h))
