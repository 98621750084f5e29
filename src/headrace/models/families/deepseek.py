"""DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and a shared expert."""

from dataclasses import replace
from typing import ClassVar

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.slices import row_range
from headrace.layers.caches import Latent
from headrace.layers.latent import HeadMatrices, LatentAttention
from headrace.layers.ops import Concat, Embedding, MoE, RMSNorm, Router
from headrace.layers.values import Value
from headrace.models.config import Key
from headrace.models.decoder import Decoder
from headrace.models.loader import Name, WeightLoader
from headrace.models.model import MTP
from headrace.models.parts import (
    ATTENTION_NORM,
    HEADS,
    MLP_NORM,
    RENORMALISE,
    ROUTER,
    experts,
    mlp,
    router,
)
from headrace.models.rope import rope, yarn_score_gain

RANK = Key("kv_lora_rank", "attention.kv_lora_rank")
ROPE_DIM = Key("qk_rope_head_dim", "rope.dimension_count")
GROUPS = Key("n_group", "expert_group_count")
CHOSEN_GROUPS = Key("topk_group", "expert_group_used_count")
GATING = Key(gguf="expert_gating_func")
CHOICE_BIAS = Name("exp_probs_b.bias", "mlp.gate.e_score_correction_bias")
JOINED = Name("attn_kv_b", "kv_b_proj").dot("weight")
LATENT_EPSILON = 1e-6  # in transformers, whatever the other norms have
# Older GGUF files leave out the groups and the chosen groups. By vocabulary and experts: V3, V2.
KNOWN_GROUPS = {(129280, 256): (8, 4), (102400, 160): (8, 3)}


class DeepSeekV3(Decoder):
    gguf_names = ("deepseek2",)
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3", "kimi_k2")
    defaults = {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "n_group": 8, "topk_group": 4}
    fixed = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "attention.temperature_scale": (0,),
    }
    # The tensors show all of these but the last three, which concern training.
    ignored = (
        "n_routed_experts", "n_shared_experts", "expert_shared_count", "first_k_dense_replace",
        "leading_dense_block_count", "moe_layer_freq", "mlp_layer_types", "q_lora_rank",
        "attention.q_lora_rank", "qk_head_dim", "head_dim", "attention.key_length",
        "num_key_value_heads", "attention.head_count_kv", "num_nextn_predict_layers",
        "num_mtp_layers", "ep_size", "aux_loss_alpha", "seq_aux",
    )  # fmt: skip

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        """GGUF has one name for the whole family, and keys for what its members do differently."""
        return cls is DeepSeekV3 or not checkpoint.is_gguf

    def layer(self, w: WeightLoader, h: Value) -> Value:
        x = self.norm(w, ATTENTION_NORM)(h)
        h += self.attention(w.within(Name(safetensors="self_attn")), x)
        x = self.norm(w, MLP_NORM)(h)
        return h + (self.moe(w) if w.has(ROUTER.dot("weight")) else mlp(self, w))(x)

    def attention(self, w: WeightLoader, x: Value) -> Value:
        config = self.config
        cache = Latent(config.count(RANK), config.count(ROPE_DIM))
        absorb, expand = self.head_matrices(w, config.count(HEADS), cache)
        head_dim, bias = absorb.inputs + cache.rope_dim, bool(config.get(Key("attention_bias")))
        compress = w.linear(Name("attn_kv_a_mqa", "kv_a_proj_with_mqa"), cache.width, x.width, bias)
        source, query, down = x, Name("attn_q", "q_proj"), Name("attn_q_a", "q_a_proj")
        if w.has(down.dot("weight")):
            small, query = w.linear(down, None, x.width, bias)(x), Name("attn_q_b", "q_b_proj")
            source = self.latent_norm(w, Name("attn_q_a_norm", "q_a_layernorm"), small.width)(small)
        queries = w.linear(query, absorb.heads * head_dim, source.width)(source)

        interleaved = bool(config.get(Key("rope_interleave"), True))
        rotation = rope(self, cache.rope_dim, interleaved=interleaved)
        if 2 * len(rotation.frequencies) != cache.rope_dim:
            raise config.unsupported(Key("partial_rotary_factor"))
        norm = self.latent_norm(w, Name("attn_kv_a_norm", "kv_a_layernorm"), cache.rank)
        scale = head_dim**-0.5 * yarn_score_gain(self)
        heads = LatentAttention(cache, absorb, expand, norm, rotation, scale)(queries, compress(x))
        return w.linear(Name("attn_output", "o_proj"), self.hidden, heads.width, bias)(heads)

    def head_matrices(
        self, w: WeightLoader, heads: int, cache: Latent
    ) -> tuple[HeadMatrices, HeadMatrices]:
        """GGUF has them apart, the keys' transposed, unless it is from before April 2025."""
        config, rank, suffix = self.config, cache.rank, "" if w.has(JOINED) else "_mla"
        key = Key("qk_nope_head_dim", f"attention.key_length{suffix}")
        rotary = cache.rope_dim if self.is_gguf else 0
        plain = config.count(key, least=rotary + 1) - rotary
        value_dim = config.count(Key("v_head_dim", f"attention.value_length{suffix}"))
        if w.has(JOINED) or not self.is_gguf:
            both = w.take(JOINED, heads * (plain + value_dim), rank)
            keys = HeadMatrices(both, heads, range(plain), transposed=True)
            return keys, HeadMatrices(both, heads, range(plain, plain + value_dim))

        def stacked(name: str, rows: int, columns: int) -> HeadMatrices:
            stack = w.take(Name(name).dot("weight"), heads, rows, columns)
            return HeadMatrices(row_range(stack, 0, heads * rows), heads, range(rows))

        return stacked("attn_k_b", rank, plain), stacked("attn_v_b", value_dim, rank)

    def latent_norm(self, w: WeightLoader, name: Name, width: int) -> RMSNorm:
        return replace(self.norm(w, name, width), epsilon=LATENT_EPSILON)

    def moe(self, w: WeightLoader) -> MoE:
        gate, shared = self.router(w), mlp(self, w, name=Name("_shexp", "mlp.shared_experts"))
        return MoE(w.index, gate, experts(w.within(Name(safetensors="mlp")), gate), shared=shared)

    def router(self, w: WeightLoader) -> Router:
        config = self.config
        renormalise = bool(config.get(RENORMALISE))
        scale = config.number(Key("routed_scaling_factor", "expert_weights_scale"), 1.0)
        plain = replace(router(self, w, ROUTER, renormalise=renormalise), scale=scale)
        count, is_sigmoid = plain.gate.width(), self.is_sigmoid(w)
        usual = KNOWN_GROUPS.get((self.table.shape[0], count), (1, 1))
        groups, chosen = config.count(GROUPS, usual[0]), config.count(CHOSEN_GROUPS, usual[1])
        if not is_sigmoid:
            if chosen < groups and self.is_gguf:  # V2 ranks a group by its best expert alone
                raise config.unsupported(GROUPS)
            return plain
        if count % groups or count < 2 * groups:
            raise config.invalid(GROUPS, f"equal groups of two or more of the {count} experts")
        if not plain.top_k <= chosen * count // groups <= count:
            raise config.invalid(CHOSEN_GROUPS, f"some groups that hold {plain.top_k} experts")
        bias = w.plain(CHOICE_BIAS, count) if w.has(CHOICE_BIAS) or not self.is_gguf else None
        return replace(
            plain, scoring="sigmoid", choice_bias=bias, groups=groups, chosen_groups=chosen
        )

    def is_sigmoid(self, w: WeightLoader) -> bool:
        """Many GGUF files do not say. In this family only sigmoid routers have a choice bias."""
        kind = self.config.count(GATING, 0, least=0)
        if kind > 2:
            raise self.config.unsupported(GATING)
        return kind == 2 if kind else w.has(CHOICE_BIAS) or not self.is_gguf

    def mtp(self, normalised: Value) -> MTP | None:
        """The block's copies of the embedding and the head are left unread."""
        w = self.weights.layer(self.depth)
        own, combine = w.within(Name("nextn")), Name("eh_proj", "eh_proj")
        if not own.has(combine.dot("weight")):
            return None
        self.weights.ignore_layers_from(self.depth)
        token = self.norm(own, Name("enorm", "enorm"))(Embedding(self.table)())
        state = self.norm(own, Name("hnorm", "hnorm"))(normalised)
        h = own.linear(combine, self.hidden, 2 * self.hidden)(Concat()(token, state))
        hidden = self.norm(own, Name("shared_head_norm", "shared_head.norm"))(self.layer(w, h))
        return MTP(normalised, self.head(hidden), hidden)


class GLM4MoeLite(DeepSeekV3):
    model_types = ("glm4_moe_lite",)
    defaults = {"routed_scaling_factor": 1.8, "norm_topk_prob": True, "rms_norm_eps": 1e-5}


class DeepSeekV2(DeepSeekV3):
    model_types = ("deepseek_v2",)
    defaults = {}
    fixed = {"scoring_func": ("softmax",), "topk_method": ("greedy",)}

    def is_sigmoid(self, w: WeightLoader) -> bool:
        if self.config.get(key := Key("norm_topk_prob")):  # transformers would ignore it
            raise self.config.unsupported(key)
        return False
