"""Flint: Qwen3 MoE with sinks, a sigmoid router and a shared expert. Only its windowed layers
know positions."""

from dataclasses import replace

from headrace.layers.ops import MoE, RoPE
from headrace.layers.values import Value
from headrace.models.config import Key
from headrace.models.decoder import Decoder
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
    window_of,
)
from headrace.models.rope import rope

WITHOUT_ROPE = Key("no_rope_layer_indices")
ROPE_PATTERN = Key(gguf="attention.rope_pattern")
SCALE = Key(gguf="expert_weights_scale")
CHOICE_BIAS = Name("exp_probs_b.bias", "mlp.gate.expert_bias")


class Flint(Decoder):
    gguf_names = ("flint",)
    model_types = ("flint",)
    defaults = {"head_dim": 128, "sliding_window": 513}
    fixed = {"expert_gating_func": (2,), "router_score_function": ("sigmoid",)}
    # The tensors show these.
    ignored = (
        "decoder_sparse_step", "mlp_only_layers", "leading_dense_block_count",
        "expert_shared_count",
    )  # fmt: skip

    def layer(self, w: WeightLoader, h: Value) -> Value:
        is_global = w.index in (0, self.depth - 1) or w.index % 4 == 1
        window = window_of(self, w.index, not is_global)
        h += attention(
            self,
            w,
            self.norm(w, ATTENTION_NORM)(h),
            rope=rope if self._turns(w.index, bool(window)) else lambda *_: RoPE(()),
            window=window,
            head_norms=True,
            sinks=Name("attn_sinks.weight", "softmax_offset|sinks"),
        )
        x = self.norm(w, MLP_NORM)(h)
        return h + (self.moe(w) if w.has(ROUTER.dot("weight")) else mlp(self, w))(x)

    def moe(self, w: WeightLoader) -> MoE:
        renormalise = self.config.get(RENORMALISE, True)
        gate = router(self, w, ROUTER, renormalise=bool(renormalise))
        scale = self.config.number(SCALE) if self.config.get(SCALE) else 1.0
        gate = replace(gate, scoring="sigmoid", scale=scale)
        if self.config.get(Key("router_expert_bias"), self.is_gguf) and w.has(CHOICE_BIAS):
            gate = replace(gate, choice_bias=w.plain(CHOICE_BIAS, gate.gate.width()))
        w.ignore(CHOICE_BIAS)
        shared = mlp(self, w, name=Name("_shexp", "mlp.shared_expert"))
        return MoE(w.index, gate, experts(w.within(Name(safetensors="mlp")), gate), shared=shared)

    def _turns(self, index: int, is_windowed: bool) -> bool:
        if (without := self.config.get(WITHOUT_ROPE)) is None:
            return self.config.flag_in(index, ROPE_PATTERN, is_windowed)
        if not isinstance(without, list):
            raise self.config.invalid(WITHOUT_ROPE, "a list of layers")
        return index not in without
