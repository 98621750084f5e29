"""Mixtral: Llama with routed experts, and a sliding window if the config names one."""

from headrace.checkpoint.container import Checkpoint
from headrace.layers.ops import MoE
from headrace.layers.values import Value
from headrace.models.families.llama import Llama
from headrace.models.loader import Name, WeightLoader
from headrace.models.parts import (
    ATTENTION_NORM,
    MLP_NORM,
    SLIDING_WINDOW,
    attention,
    experts,
    router,
)


class Mixtral(Llama):
    model_types = ("mixtral",)
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5}

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        """GGUF calls it Llama."""
        return not checkpoint.is_gguf or "blk.0.ffn_gate_inp.weight" in checkpoint.tensors

    def layer(self, w: WeightLoader, h: Value) -> Value:
        window = self.config.count(SLIDING_WINDOW, 0, least=0)
        h += attention(self, w, self.norm(w, ATTENTION_NORM)(h), window=window)
        block = w.within(Name(safetensors="block_sparse_moe|mlp"))
        gate = router(self, block, Name("ffn_gate_inp", "gate"))
        moe = MoE(w.index, gate, experts(block, gate, separate=("w1", "w3", "w2")))
        return h + moe(self.norm(w, MLP_NORM)(h))
