"""Qwen3.5, 3.6 and 3.8, dense and MoE: gated delta nets, with gated attention every few layers."""

from dataclasses import replace
from typing import ClassVar

from headrace.errors import ModelError
from headrace.layers.ops import Concat, Embedding, GatedDeltaNet, MergedLinear, MoE, RoPE
from headrace.layers.values import Value
from headrace.models.config import Allowed, Key
from headrace.models.decoder import Decoder
from headrace.models.loader import Name, WeightLoader
from headrace.models.model import MTP, Model
from headrace.models.parts import (
    ATTENTION_NORM,
    ROUTER,
    attention,
    experts,
    mlp,
    router,
)
from headrace.models.rope import rope
from headrace.models.vision import image_sections, read_tower

MLP_NORM = Name("post_attention_norm|ffn_norm", "post_attention_layernorm")
QKV, Z = Name("attn_qkv", "in_proj_qkv"), Name("attn_gate", "in_proj_z")
QKV_GATE = Name("attn_qkv_gate")
VALUE_HEADS = Key("linear_num_value_heads", "ssm.time_step_rank")


class Qwen35(Decoder):
    gguf_names: ClassVar[tuple[str, ...]] = ("qwen35", "qwen35moe")
    model_types: ClassVar[tuple[str, ...]] = (
        "qwen3_5",
        "qwen3_5_text",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
    )
    defaults = {"partial_rotary_factor": 0.25}
    fixed: ClassVar[Allowed] = {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")}
    # The tensors show the first five, and the rest concern images and training.
    ignored: ClassVar[tuple[str, ...]] = (
        "layer_types", "full_attention_interval", "mlp_only_layers", "ssm.inner_size",
        "attention.recurrent_layers", "rope.dimension_sections", "rope.mrope_interleaved",
        "mamba_ssm_dtype",
    )  # fmt: skip
    norms_add_one = True
    tiles_heads = True
    image_problem: ClassVar[str | None] = None  # why a derived family takes no images
    sections = 0, 0  # of its RoPE

    def build(self) -> Model:
        tower, problem = None, self.image_problem
        if not (problem or self.pooling):
            try:
                tower, self.sections = (
                    read_tower(self.checkpoint, self.hidden),
                    image_sections(self.config),
                )
            except ModelError as error:  # text does not depend on the tower
                problem = str(error)
        return replace(super().build(), tower=tower, tower_problem=problem or Model.tower_problem)

    def layer(self, w: WeightLoader, h: Value) -> Value:
        h += self.mixer(w, self.norm(w, ATTENTION_NORM)(h))
        return h + self.feed_forward(w, self.norm(w, MLP_NORM)(h))

    def mixer(self, w: WeightLoader, x: Value) -> Value:
        if w.has(Name("ssm_a", "linear_attn.A_log")):
            return self.linear_attention(w.within(Name(safetensors="linear_attn")), x)
        return self.attention(w, x)

    def attention(self, w: WeightLoader, x: Value) -> Value:
        def in_sections(model: Decoder, head_dim: int) -> RoPE:
            return replace(rope(model, head_dim), sections=self.sections)

        return attention(self, w, x, rope=in_sections, head_norms=True, gated=True)

    def feed_forward(self, w: WeightLoader, x: Value) -> Value:
        return (self.moe(w) if w.has(ROUTER.dot("weight")) else mlp(self, w))(x)

    def moe(self, w: WeightLoader) -> MoE:
        gate = router(self, w, ROUTER, renormalise=self.renormalises())
        shared_gate = Name("ffn_gate_inp_shexp", "mlp.shared_expert_gate")
        return MoE(
            w.index,
            gate,
            experts(w.within(Name(safetensors="mlp")), gate),
            shared=mlp(self, w, name=Name("_shexp", "mlp.shared_expert")),
            shared_gate=w.linear(shared_gate, 1, self.hidden),
        )

    def renormalises(self) -> bool:
        return True

    def sigmoid_gate(self) -> bool:
        return False

    def linear_attention(self, w: WeightLoader, x: Value) -> Value:
        config = self.config
        key_heads = config.count(Key("linear_num_key_heads", "ssm.group_count"))
        key_dim = config.count(Key("linear_key_head_dim", "ssm.state_size"))
        heads = config.count(VALUE_HEADS)
        value_dim = config.count(Key("linear_value_head_dim", "ssm.state_size"))
        taps = config.count(Key("linear_conv_kernel_dim", "ssm.conv_kernel"))
        if heads % key_heads:
            raise config.invalid(VALUE_HEADS, "a multiple of the key heads")
        values = heads * value_dim
        channels = 2 * key_heads * key_dim + values
        net = GatedDeltaNet(
            key_heads=key_heads,
            value_heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            convolution=w.plain(Name("ssm_conv1d", "conv1d").dot("weight"), channels, taps),
            decay=w.plain(Name("ssm_a", "A_log"), heads),
            decay_is_log=not self.is_gguf,
            time_bias=w.plain(Name("ssm_dt.bias|ssm_dt", "dt_bias"), heads),
            output_norm=replace(self.norm(w, Name("ssm_norm", "norm"), value_dim), offset=0.0),
            # Ollama's converter says whether it has reordered them.
            tiled=bool(
                config.get(Key(gguf="ssm.v_head_reordered"), self.is_gguf and self.tiles_heads)
            ),
            sigmoid_gate=self.sigmoid_gate(),
        )
        output = w.linear(Name("ssm_out", "out_proj"), self.hidden, values)
        return output(net(self.delta_inputs(w, net, x)))

    def delta_inputs(self, w: WeightLoader, net: GatedDeltaNet, x: Value) -> Value:
        qkv, gate = w.linears({QKV: net.channels, Z: net.width()}, x.width, fused=QKV_GATE)
        names = Name("ssm_beta", "in_proj_b"), Name("ssm_alpha", "in_proj_a")
        rows = dict.fromkeys(names, net.value_heads)
        beta, alpha = w.linears(rows, x.width, fused=Name("ssm_beta_alpha"))
        return MergedLinear((qkv, gate, alpha, beta))(x)

    def mtp_weights(self) -> tuple[WeightLoader, WeightLoader]:
        """Those of the block's layer, and those around it."""
        w = self.weights.layer(self.depth, safetensors="mtp.layers.0")
        return w, w.within(Name("nextn")) if self.is_gguf else self.weights.within(Name("", "mtp"))

    def mtp(self, normalised: Value) -> MTP | None:
        w, own = self.mtp_weights()
        combine = Name("eh_proj", "fc")
        if not own.has(combine.dot("weight")):
            return None
        token = self.norm(own, Name("enorm", "pre_fc_norm_embedding"))(Embedding(self.table)())
        state = self.norm(own, Name("hnorm", "pre_fc_norm_hidden"))(normalised)
        h = own.linear(combine, self.hidden, 2 * self.hidden)(Concat()(token, state))
        hidden = self.norm(own, Name("shared_head_norm", "norm"))(self.layer(w, h))
        return MTP(normalised, self.head(hidden), hidden)
