"""Qwen3, dense and MoE: Llama with a norm on each query and key head."""

from headrace.models.decoder import Layer, Model
from headrace.models.loader import Place
from headrace.models.parts import Parts


def build(parts: Parts) -> Model:
    # GGUF files leave this out because llama.cpp always renormalises.
    renormalise = bool(parts.settings.get("norm_topk_prob", parts.weights.is_gguf))

    def layer(place: Place) -> Layer:
        attention = parts.attention(place, head_norms=True)
        if parts.has_experts(place):
            return Layer(attention, parts.moe(place, renormalise=renormalise))
        return Layer(attention, parts.feed_forward(place))

    return parts.model(layer)
