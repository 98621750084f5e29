"""Gemma 4's language model. Beyond Gemma 3 it has wider heads in its global layers, experts beside
the MLP (26B-A4B), and an input for each layer and caches that layers share (E2B and E4B)."""

from dataclasses import replace
from functools import cached_property

from headrace.checkpoint.slices import row_range
from headrace.layers.caches import Full, Window
from headrace.layers.elementwise import Multiply, Scale, Unary, soft_cap
from headrace.layers.ops import GEGLU, Attention, Embedding, Linear, MergedLinear, MoE, RMSNorm
from headrace.layers.values import Value
from headrace.models.config import Key
from headrace.models.decoder import Decoder
from headrace.models.loader import Name, WeightLoader
from headrace.models.parts import (
    ATTENTION_NORM,
    HEADS,
    SLIDING_WINDOW,
    experts,
    mlp,
    router,
    window_of,
)
from headrace.models.rope import rope

SHARED_LAYERS = Key("num_kv_shared_layers", "attention.shared_kv_layers")
INPUT_WIDTH = Key("hidden_size_per_layer_input", "embedding_length_per_layer_input")
SOFT_CAP = Key("final_logit_softcapping", "final_logit_softcapping")
QUERY, KEY, VALUE = Name("attn_q", "q_proj"), Name("attn_k", "k_proj"), Name("attn_v", "v_proj")
FUSED, KEY_NORM = Name("attn_qkv"), Name("attn_k_norm", "k_norm")
ROUTER = Name("ffn_gate_inp", "router.proj")
INPUT_TABLE = Name("per_layer_token_embd.weight", "embed_tokens_per_layer.weight")


class Gemma4(Decoder):
    gguf_names = ("gemma4",)
    model_types = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
    defaults = {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            },
        },
    }
    fixed = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": (False, "vision"),
    }
    # The tensors show these, or else they concern a part that the model lacks.
    ignored = (
        "top_k_experts", "expert_used_count",
        "head_dim", "global_head_dim", "num_key_value_heads", "num_global_key_value_heads",
        "per_layer_config", "attention_k_eq_v", "enable_moe_block", "use_double_wide_mlp",
        "vocab_size_per_layer_input", "attention.head_count_kv", "attention.key_length",
        "attention.key_length_swa", "attention.value_length_swa", "vision_soft_tokens_per_image",
    )  # fmt: skip

    @cached_property
    def embedded(self) -> Value:
        return Embedding(self.table, self.hidden**0.5)()

    def embed(self) -> Value:
        return self.embedded

    def layer(self, w: WeightLoader, h: Value) -> Value:
        x = self.attention(w.within(Name(safetensors="self_attn")), self.norm(w, ATTENTION_NORM)(h))
        h += self.norm(w, Name("post_attention_norm", "post_attention_layernorm"))(x)
        x = mlp(self, w, GEGLU)(self.norm(w, Name("ffn_norm", "pre_feedforward_layernorm"))(h))
        if w.has(ROUTER.dot("weight")):
            x = self.norm(w, Name("post_ffw_norm_1", "post_feedforward_layernorm_1"))(x)
            x += self.norm(w, Name("post_ffw_norm_2", "post_feedforward_layernorm_2"))(
                self.moe(w, h)
            )
        h += self.norm(w, Name("post_ffw_norm", "post_feedforward_layernorm"))(x)
        if self.config.get(INPUT_WIDTH) or self.weights.has(INPUT_TABLE):
            h += self.layer_input(w, h)
        scalar = Name("layer_output_scale.weight", "layer_scalar")
        return Scale(weight=w.plain(scalar, 1))(h) if w.has(scalar) else h

    def head(self, x: Value) -> Value:
        logits = super().head(x)
        return (
            soft_cap(self.config.number(SOFT_CAP))(logits) if self.config.get(SOFT_CAP) else logits
        )

    def attention(self, w: WeightLoader, x: Value) -> Value:
        heads, window = self.config.count_in(w.index, HEADS), self._windows[w.index]
        query_norm = RMSNorm(
            w.plain(Name("attn_q_norm", "q_norm").dot("weight"), None), self.epsilon
        )
        head_dim, source = query_norm.width(), self._sources[w.index]
        appends, bias = source == w.index, bool(self.config.get(Key("attention_bias")))
        if appends:
            parts = _, key, _ = self.projections(w, heads * head_dim, bias)
            kv_heads = key.width() // head_dim
            if key.width() % head_dim or heads % kv_heads:
                raise w.unreadable(key.weight.name, f"is not a whole share of the {heads} heads")
            # A prompt goes layer by layer, so a ring would have moved on before a later layer read.
            is_ring = window and self._sources.count(w.index) == 1
            self._caches[source] = (
                Window(kv_heads, head_dim, window) if is_ring else Full(kv_heads, head_dim)
            )
        else:
            parts = [w.linear(QUERY, heads * head_dim, self.hidden, bias)]
            w.ignore(*(name.dot("weight") for name in (KEY, VALUE, KEY_NORM)))
        cache = self._caches[source]
        if cache.head_dim != head_dim or heads % cache.kv_heads:
            raise self.config.invalid(SHARED_LAYERS, "layers whose heads are alike")
        attend = Attention(
            heads=heads,
            cache=cache,
            score_scale=1.0,
            rope=rope(self, head_dim, sliding=bool(window)),
            query_norm=query_norm,
            key_norm=self.norm(w, KEY_NORM, head_dim) if appends else None,
            normalises_values=appends,
            appends=appends,
            paged_window=window if cache.paged else 0,
        )
        output = w.linear(Name("attn_output", "o_proj"), self.hidden, heads * head_dim, bias)
        return output(attend(MergedLinear(tuple(parts))(x)))

    def projections(self, w: WeightLoader, queries: int, bias: bool) -> list[Linear]:
        """A layer without a matrix for values makes them with that of its keys."""
        if w.has(FUSED.dot("weight")):
            keys = max(1, (w.linear(FUSED, None, self.hidden).width() - queries) // 2)
            return w.linears({QUERY: queries, KEY: keys, VALUE: keys}, self.hidden, FUSED)
        key = value = w.linear(KEY, None, self.hidden, bias)
        if w.has(VALUE.dot("weight")):
            value = w.linear(VALUE, key.width(), self.hidden, bias)
        return [w.linear(QUERY, queries, self.hidden, bias), key, value]

    def moe(self, w: WeightLoader, h: Value) -> Value:
        gate = router(self, w, ROUTER, top_k=Key("top_k_experts", "expert_used_count"))
        gate = replace(gate, gate=replace(gate.gate, scale=self.hidden**-0.5))
        scales = Name("ffn_down_exps.scale", "router.per_expert_scale")
        if w.has(scales) or not self.is_gguf:  # NVFP4 files have them in the weights' own factors
            gate = replace(gate, expert_scales=w.plain(scales, gate.gate.width()))
        gains = w.plain(Name("ffn_gate_inp.scale", "router.scale"), self.hidden)
        x = self.norm(w, Name("pre_ffw_norm_2", "pre_feedforward_layernorm_2"))(h)
        return MoE(w.index, gate, experts(w, gate), GEGLU)(x, RMSNorm(gains, self.epsilon)(h))

    def layer_input(self, w: WeightLoader, h: Value) -> Value:
        """Each layer reads only its own part of a token's row, and of the projection."""
        shared, width = self.weights, self.config.count(INPUT_WIDTH, 256)
        table = shared.plain(INPUT_TABLE, self.table.shape[0], self.depth * width)
        if width % table.quant_type.block_weights:
            raise w.unreadable(table.name, "has blocks that span layers")
        table = replace(table, shape=(table.shape[0] * self.depth, width))
        looked_up = Embedding(table, width**0.5, stride=self.depth, first=w.index)()
        name = Name("per_layer_model_proj", "per_layer_model_projection")
        whole = shared.linear(name, self.depth * width, self.hidden).weight
        project = Linear(row_range(whole, w.index * width, width), scale=self.hidden**-0.5)
        norm = self.norm(shared, Name("per_layer_proj_norm", "per_layer_projection_norm"), width)
        own = norm(project(self.embedded)) + looked_up
        gate = w.linear(Name("inp_gate", "per_layer_input_gate"), width, self.hidden)(h)
        x = Multiply()(Unary("gelu_tanh", outer=0.5**0.5)(gate), own)
        x = w.linear(Name("proj", "per_layer_projection"), self.hidden, width)(x)
        return self.norm(w, Name("post_norm", "post_per_layer_input_norm"))(x)

    @cached_property
    def _caches(self) -> dict[int, Full | Window]:
        return {}

    @cached_property
    def _windows(self) -> list[int]:
        """The last layer is global, whatever the config says."""
        # The tensors vouch for the depth before anything is sized by it.
        self.weights.layer(self.depth - 1).plain(ATTENTION_NORM.dot("weight"), self.hidden)
        self.config.count(SLIDING_WINDOW)  # its default differs between the model types
        windows = [window_of(self, i, (i + 1) % 6 != 0) for i in range(self.depth)]
        return [*windows[:-1], 0]

    @cached_property
    def _sources(self) -> list[int]:
        """Whose cache each layer reads: its own, or that of the last of its kind to have one."""
        owners = self.depth - self.config.count(SHARED_LAYERS, 0, least=0)
        last = {window: i for i, window in enumerate(self._windows[: max(0, owners)])}
        if len(last) < len(set(self._windows)):
            raise self.config.invalid(SHARED_LAYERS, "a count that leaves a layer of each kind")
        return [*range(owners), *(last[window] for window in self._windows[owners:])]
