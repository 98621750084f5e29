"""Qwen3, dense and MoE: Llama with a norm on each query and key head."""

from headrace.layers.ops import MoE
from headrace.layers.values import Value
from headrace.models.decoder import Decoder
from headrace.models.families.qwen2 import Qwen2
from headrace.models.loader import Name, WeightLoader
from headrace.models.parts import (
    ATTENTION_NORM,
    MLP_NORM,
    RENORMALISE,
    ROUTER,
    attention,
    experts,
    mlp,
    router,
)


class Qwen3(Decoder):
    gguf_names = ("qwen3", "qwen3moe")
    model_types = ("qwen3", "qwen3_moe")
    ignored = (*Qwen2.ignored, "decoder_sparse_step", "mlp_only_layers")  # the tensors show these

    def layer(self, w: WeightLoader, h: Value) -> Value:
        h += attention(self, w, self.norm(w, ATTENTION_NORM)(h), head_norms=True)
        x = self.norm(w, MLP_NORM)(h)
        if not w.has(ROUTER.dot("weight")):
            return h + mlp(self, w)(x)
        # GGUF files leave this out because llama.cpp always renormalises.
        renormalise = self.config.get(RENORMALISE, self.is_gguf)
        gate = router(self, w, ROUTER, renormalise=bool(renormalise))
        return h + MoE(w.index, gate, experts(w.within(Name(safetensors="mlp")), gate))(x)
