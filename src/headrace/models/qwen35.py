"""Qwen3.5, 3.6 and 3.8, dense and MoE: gated delta nets, with gated attention every few layers."""

from dataclasses import replace

from headrace.backends.blocks import GatedDeltaNet, LMHead, Mixer, Projection
from headrace.errors import ModelError
from headrace.models.decoder import MTP, Layer, Model
from headrace.models.loader import Place
from headrace.models.parts import Parts


def build(parts: Parts) -> Model:
    parts.rotary_share = 0.25
    parts.norm_offset = 0.0 if parts.weights.is_gguf else 1.0  # the converter adds the one
    model = parts.model(lambda place: _layer(parts, place))
    try:
        return replace(model, predictor=_predictor(parts, model))
    except ModelError:
        # Many files leave the predictor out, and the model's answers do not depend on it.
        return model


def _layer(parts: Parts, place: Place) -> Layer:
    mixer: Mixer
    if parts.weights.has("ssm_a", place):
        mixer = _delta_rule(parts, place)
    else:
        mixer = parts.attention(place, head_norms=True, gated=True)
    if parts.has_experts(place):
        return Layer(mixer, parts.moe(place, shared=True))
    return Layer(mixer, parts.feed_forward(place))


def _delta_rule(parts: Parts, place: Place) -> GatedDeltaNet:
    count, weights, hidden = parts.settings.count, parts.weights, parts.hidden
    key_heads, key_dim = count("linear_num_key_heads"), count("linear_key_head_dim")
    value_heads, value_dim = count("linear_num_value_heads"), count("linear_value_head_dim")
    if value_heads % key_heads:
        raise parts.settings.invalid("linear_num_value_heads", "a multiple of the key heads")
    values = value_heads * value_dim
    channels = 2 * key_heads * key_dim + values
    qkv, gate = weights.matrices(
        {"attn_qkv": channels, "attn_gate": values}, place, hidden, fused="attn_qkv_gate"
    )
    beta, alpha = weights.matrices(
        {"ssm_beta": value_heads, "ssm_alpha": value_heads}, place, hidden, fused="ssm_beta_alpha"
    )
    return GatedDeltaNet(
        inputs=Projection(parts.norm("attn_norm", place), (qkv, gate, alpha, beta)),
        output=weights.take("ssm_out", place, hidden, values),
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        convolution=weights.plain("ssm_conv1d", place, channels, count("linear_conv_kernel_dim")),
        decay=weights.plain("ssm_a", place, value_heads),
        decay_is_log=not weights.is_gguf,
        time_bias=weights.plain("ssm_dt", place, value_heads),
        output_norm=replace(parts.norm("ssm_norm", place, value_dim), offset=0.0),
        tiled=weights.is_gguf,
    )


def _predictor(parts: Parts, model: Model) -> MTP:
    place = Place(len(model.layers), predictor=True)
    return MTP(
        embedding_norm=parts.norm("nextn.enorm", place),
        hidden_norm=parts.norm("nextn.hnorm", place),
        combine=parts.weights.take("nextn.eh_proj", place, parts.hidden, 2 * parts.hidden),
        layer=_layer(parts, place),
        head=LMHead(parts.norm("nextn.shared_head_norm", place), model.head.matrix),
    )
