"""Granite MoE: Llama's attention, routed experts, and four fixed multipliers."""

from headrace.models.decoder import Layer, Model
from headrace.models.loader import Place
from headrace.models.parts import Parts


def build(parts: Parts) -> Model:
    number = parts.settings.number
    parts.rotary_interleaved = parts.weights.is_gguf  # converted as Llama is

    def layer(place: Place) -> Layer:
        attention = parts.attention(place, score_scale=number("attention_multiplier", 1))
        return Layer(attention, parts.moe(place), number("residual_multiplier", 1))

    return parts.model(layer, number("embedding_multiplier", 1), 1 / number("logits_scaling", 1))
