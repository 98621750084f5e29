"""Granite MoE: Llama's attention, routed experts, and four fixed multipliers."""

from dataclasses import replace

from headrace.layers.ops import Embedding, Linear, MoE
from headrace.layers.values import Add, Value
from headrace.models.config import Key
from headrace.models.decoder import Decoder
from headrace.models.loader import Name, WeightLoader
from headrace.models.parts import ATTENTION_NORM, MLP_NORM, attention, experts, router

STACKED = "input_linear.weight|experts.gate_up_proj", "output_linear.weight|experts.down_proj"


class GraniteMoE(Decoder):
    gguf_names = ("granitemoe",)
    model_types = ("granitemoe",)
    pairs_rope_rows = True

    def embed(self) -> Value:
        scale = self.config.number(Key("embedding_multiplier", "embedding_scale"), 1)
        return Embedding(self.table, scale)()

    def layer(self, w: WeightLoader, h: Value) -> Value:
        add = Add(self.config.number(Key("residual_multiplier", "residual_scale"), 1))
        scale = self.config.number(Key("attention_multiplier", "attention.scale"), 1)
        x = self.norm(w, ATTENTION_NORM)(h)
        h = add(h, attention(self, w, x, score_scale=scale))
        block = w.within(Name(safetensors="block_sparse_moe"))
        gate = router(self, block, Name("ffn_gate_inp", "router.layer|router"))
        moe = MoE(w.index, gate, experts(block, gate, STACKED))
        return add(h, moe(self.norm(w, MLP_NORM)(h)))

    def lm_head(self) -> Linear:
        divisor = self.config.number(Key("logits_scaling", "logit_scale"), 1)
        return replace(super().lm_head(), scale=1 / divisor)
