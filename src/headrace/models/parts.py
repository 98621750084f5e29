"""The blocks that architectures have in common, built from a checkpoint."""

from collections.abc import Callable

from headrace.backends.blocks import (
    MLP,
    Attention,
    Embedding,
    GatedUnit,
    LMHead,
    MoE,
    Projection,
    RMSNorm,
    RoPE,
)
from headrace.models.config import ModelConfig
from headrace.models.decoder import Layer, Model
from headrace.models.loader import Place, WeightLoader
from headrace.models.rope import build_rotary


class Parts:
    """An architecture sets the attributes in which it is unusual, then asks for blocks."""

    def __init__(self, settings: ModelConfig, weights: WeightLoader) -> None:
        self.settings = settings
        self.weights = weights
        self.hidden = settings.count("hidden_size")
        self.epsilon = settings.number("rms_norm_eps", 1e-6)
        self.norm_offset = 0.0
        self.rotary_share = 1.0
        self.rotary_interleaved = False
        self._rotary: RoPE | None = None

    def norm(self, role: str, place: Place | None, width: int | None = None) -> RMSNorm:
        weight = self.weights.plain(role, place, width or self.hidden)
        return RMSNorm(weight, self.epsilon, self.norm_offset)

    def attention(
        self,
        place: Place,
        *,
        head_norms: bool = False,
        gated: bool = False,
        score_scale: float | None = None,
    ) -> Attention:
        settings, weights = self.settings, self.weights
        heads = settings.count("num_attention_heads")
        kv_heads = settings.count("num_key_value_heads", heads)
        head_dim = settings.count("head_dim", self.hidden // heads)
        if heads % kv_heads:
            raise settings.invalid("num_key_value_heads", f"a divisor of the {heads} heads")
        rows = {
            "attn_q": heads * head_dim * (2 if gated else 1),
            "attn_k": kv_heads * head_dim,
            "attn_v": kv_heads * head_dim,
        }
        # The shapes vouch for head_dim before anything is sized by it.
        matrices = weights.matrices(rows, place, self.hidden, fused="attn_qkv")
        self._rotary = self._rotary or build_rotary(
            settings, weights, head_dim, self.rotary_share, self.rotary_interleaved
        )
        return Attention(
            inputs=Projection(self.norm("attn_norm", place), tuple(matrices)),
            output=weights.take("attn_output", place, self.hidden, heads * head_dim),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            score_scale=score_scale or head_dim**-0.5,
            rotary=self._rotary,
            query_norm=self.norm("attn_q_norm", place, head_dim) if head_norms else None,
            key_norm=self.norm("attn_k_norm", place, head_dim) if head_norms else None,
            gated=gated,
        )

    def feed_forward(self, place: Place) -> MLP:
        return MLP(self.norm("ffn_norm", place), self._gated_unit(place, ""))

    def has_experts(self, place: Place) -> bool:
        return self.weights.has("ffn_gate_inp", place)

    def moe(self, place: Place, *, renormalise: bool = True, shared: bool = False) -> MoE:
        take = self.weights.take
        router = take("ffn_gate_inp", place, None, self.hidden)
        experts = router.shape[0]
        top_k = self.settings.count("num_experts_per_tok")
        if top_k > experts:
            raise self.settings.invalid("num_experts_per_tok", f"at most the {experts} experts")
        return MoE(
            layer=place.index,
            norm=self.norm("ffn_norm", place),
            router=router,
            experts=self.weights.experts(place, experts, self.hidden),
            top_k=top_k,
            renormalise=renormalise,
            shared=self._gated_unit(place, "_shexp") if shared else None,
            shared_gate=take("ffn_gate_inp_shexp", place, 1, self.hidden) if shared else None,
        )

    def model(
        self,
        layer: Callable[[Place], Layer],
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> Model:
        settings, weights = self.settings, self.weights
        depth = settings.count("num_hidden_layers")
        if weights.is_gguf and (extra := settings.count("mtp_num_hidden_layers", 0, least=0)):
            if extra >= depth:
                raise settings.invalid("num_hidden_layers", "more blocks than the predictor's")
            depth -= extra
            weights.ignore_layers_from(depth)

        table = weights.plain("token_embd", None, None, self.hidden)
        tied = settings.may_tie_head and not weights.has("output")
        matrix = table if tied else weights.take("output", None, *table.shape)
        return Model(
            architecture=settings.architecture,
            trained_context=settings.count("max_position_embeddings"),
            embedding=Embedding(table, embedding_scale),
            layers=tuple(layer(Place(index)) for index in range(depth)),
            head=LMHead(self.norm("output_norm", None), matrix, logit_scale),
        )

    def _gated_unit(self, place: Place, suffix: str) -> GatedUnit:
        gate = self.weights.take(f"ffn_gate{suffix}", place, None, self.hidden)
        up = self.weights.take(f"ffn_up{suffix}", place, *gate.shape)
        return GatedUnit(gate, up, self.weights.take(f"ffn_down{suffix}", place, *gate.shape[::-1]))
