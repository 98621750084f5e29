"""Gemma 3's language model: sliding windows in most layers, a norm on each side of every block,
and GELU."""

from functools import partial

from headrace.layers.ops import GEGLU, Embedding
from headrace.layers.values import Value
from headrace.models.config import Key
from headrace.models.decoder import Decoder
from headrace.models.loader import Name, WeightLoader
from headrace.models.parts import ATTENTION_NORM, HEADS, attention, mlp, window_of
from headrace.models.rope import rope

LAYERS_OF_27B = 62


class Gemma3(Decoder):
    gguf_names = ("gemma3",)
    model_types = ("gemma3", "gemma3_text")
    defaults = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    fixed = {"hidden_activation": ("gelu_pytorch_tanh",)}
    ignored = ("rope_local_base_freq",)  # in a model without windows
    norms_add_one = True

    def embed(self) -> Value:
        return Embedding(self.table, self.hidden**0.5)()

    def layer(self, w: WeightLoader, h: Value) -> Value:
        window = window_of(self, w.index, (w.index + 1) % 6 != 0)
        x = attention(
            self,
            w,
            self.norm(w, ATTENTION_NORM)(h),
            rope=partial(rope, sliding=bool(window)),
            window=window,
            head_norms=True,
            score_scale=self._score_scale(),
        )
        h += self.norm(w, Name("post_attention_norm", "post_attention_layernorm"))(x)
        x = mlp(self, w, GEGLU)(self.norm(w, Name("ffn_norm", "pre_feedforward_layernorm"))(h))
        return h + self.norm(w, Name("post_ffw_norm", "post_feedforward_layernorm"))(x)

    def _score_scale(self) -> float | None:
        if not self.is_gguf:
            return float(self.config.number(Key("query_pre_attn_scalar")) ** -0.5)
        # GGUF lacks the setting. It is the head's width in every size but one, as llama.cpp has it.
        if self.depth != LAYERS_OF_27B:
            return None
        return float((self.hidden / self.config.count(HEADS)) ** -0.5)
