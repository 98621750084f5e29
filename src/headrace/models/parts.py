"""The parts that families share, under the names that Llama gave their tensors and settings."""

from collections.abc import Callable

from headrace.checkpoint.expert_set import ExpertSet
from headrace.checkpoint.slices import Stack
from headrace.checkpoint.tensor import Tensor
from headrace.layers.caches import Full, Window
from headrace.layers.ops import (
    MLP,
    SWIGLU,
    Activation,
    Attention,
    Linear,
    MergedLinear,
    RoPE,
    Router,
)
from headrace.layers.values import Value
from headrace.models.config import Key
from headrace.models.decoder import Decoder
from headrace.models.loader import Name, WeightLoader
from headrace.models.rope import rope

ATTENTION_NORM = Name("attn_norm", "input_layernorm")
MLP_NORM = Name("ffn_norm", "post_attention_layernorm")
ROUTER = Name("ffn_gate_inp", "mlp.gate")
HEADS = Key("num_attention_heads", "attention.head_count")
KV_HEADS = Key("num_key_value_heads", "attention.head_count_kv")
HEAD_DIM = Key("head_dim", "attention.key_length")
SLIDING_WINDOW = Key("sliding_window", "attention.sliding_window")
LAYER_TYPES = Key("layer_types")
WINDOW_PATTERN = Key("sliding_window_pattern", "attention.sliding_window_pattern")
TOP_K = Key("num_experts_per_tok", "expert_used_count")
RENORMALISE = Key("norm_topk_prob", "expert_weights_norm")


def window_of(model: Decoder, index: int, usually: bool) -> int:
    """A layer's sliding window, or 0. `usually` says if it has one where the settings do not."""
    config = model.config
    window = config.count(SLIDING_WINDOW, 0, least=0)
    if type(config.get(WINDOW_PATTERN)) is int:  # every so many layers is global
        slides = (index + 1) % config.count(WINDOW_PATTERN) != 0
    else:
        slides = config.flag_in(index, WINDOW_PATTERN, usually)
    if (types := config.get(LAYER_TYPES)) is None:
        return window * slides
    try:
        return {"sliding_attention": window, "full_attention": 0}[types[index]]
    except (LookupError, TypeError):
        raise config.unsupported(LAYER_TYPES) from None


def attention(
    model: Decoder,
    w: WeightLoader,
    x: Value,
    *,
    rope: Callable[[Decoder, int], RoPE] = rope,
    window: int = 0,
    qkv_bias: bool = False,
    head_norms: bool = False,
    gated: bool = False,
    score_scale: float | None = None,
    sinks: Name | None = None,
) -> Value:
    """Self-attention with its input and output projections. `rope` is given the head's width."""
    config, w = model.config, w.within(Name(safetensors="self_attn"))
    heads = config.count_in(w.index, HEADS)
    kv_heads = config.count_in(w.index, KV_HEADS, heads)
    head_dim = config.count(HEAD_DIM, model.hidden // heads)
    if heads % kv_heads:
        raise config.invalid(KV_HEADS, f"a divisor of the {heads} heads")
    bias = bool(config.get(Key("attention_bias"))) and not qkv_bias
    rows = {
        Name("attn_q", "q_proj"): heads * head_dim * (2 if gated else 1),
        Name("attn_k", "k_proj"): kv_heads * head_dim,
        Name("attn_v", "v_proj"): kv_heads * head_dim,
    }
    # The shapes vouch for head_dim before anything is sized by it.
    qkv = MergedLinear(tuple(w.linears(rows, x.width, Name("attn_qkv"), bias or qkv_bias)))
    attend = Attention(
        heads=heads,
        cache=Window(kv_heads, head_dim, window) if window else Full(kv_heads, head_dim),
        score_scale=score_scale or head_dim**-0.5,
        rope=rope(model, head_dim),
        query_norm=model.norm(w, Name("attn_q_norm", "q_norm"), head_dim) if head_norms else None,
        key_norm=model.norm(w, Name("attn_k_norm", "k_norm"), head_dim) if head_norms else None,
        gated=gated,
        sinks=w.plain(sinks, heads) if sinks else None,
    )
    output = w.linear(Name("attn_output", "o_proj"), model.hidden, heads * head_dim, bias)
    return output(attend(qkv(x)))


def mlp(
    model: Decoder,
    w: WeightLoader,
    activation: Activation = SWIGLU,
    name: Name = Name("", "mlp"),  # noqa: B008
) -> MLP:
    """In GGUF, `name` follows the name of each matrix."""
    bias = bool(model.config.get(Key("mlp_bias")))

    def linear(part: str, rows: int | None, columns: int) -> Linear:
        own = Name(f"ffn_{part}{name.gguf}", name.dot(f"{part}_proj").safetensors)
        return w.linear(own, rows, columns, bias)

    gate = linear("gate", None, model.hidden)
    up = linear("up", gate.width(), model.hidden)
    return MLP(gate, up, linear("down", model.hidden, gate.width()), activation)


def router(
    model: Decoder,
    w: WeightLoader,
    name: Name,
    *,
    renormalise: bool = True,
    bias: bool = False,
    top_k: Key = TOP_K,
) -> Router:
    gate, chosen = w.linear(name, None, model.hidden, bias), model.config.count(top_k)
    if chosen > gate.width():
        raise model.config.invalid(top_k, f"at most the {gate.width()} experts")
    return Router(gate, chosen, renormalise)


def experts(
    w: WeightLoader,
    router: Router,
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
    separate: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> ExpertSet:
    """Safetensors has the `stacked` tensors, or else the `separate` ones under `experts.N`."""
    count, hidden = router.gate.weight.shape
    gate_up = Name("ffn_gate_up_exps.weight", stacked[0])
    down = Name("ffn_down_exps.weight", stacked[1])
    if not w.has(down) and (not w.is_gguf or w.has(Name("ffn_down.0.weight"))):
        downs = _one_by_one(w, count, "down", separate[2], hidden, None)
        shape = downs[0].shape[::-1]
        gates = _one_by_one(w, count, "gate", separate[0], *shape)
        return ExpertSet(gates, _one_by_one(w, count, "up", separate[1], *shape), downs)
    stack = w.take(down, count, hidden, None)
    width = stack.shape[2]
    if w.has(gate_up) or not w.is_gguf:
        both = w.take(gate_up, count, 2 * width, hidden)
        gate, up = Stack(both, range(width)), Stack(both, range(width, 2 * width))
    else:
        gate = Stack(w.take(Name("ffn_gate_exps.weight"), count, width, hidden))
        up = Stack(w.take(Name("ffn_up_exps.weight"), count, width, hidden))
    return ExpertSet(gate, up, Stack(stack))


def _one_by_one(
    w: WeightLoader, count: int, part: str, spelt: str, *shape: int | None
) -> list[Tensor]:
    tensors = [
        w.take(Name(f"ffn_{part}.{i}.weight", f"experts.{i}.{spelt}.weight"), *shape)
        for i in range(count)
    ]
    for tensor in tensors:
        if _format_of(tensor) != _format_of(tensors[0]):
            raise w.unreadable(tensor.name, "is stored unlike its layer's first expert")
    return tensors


def _format_of(tensor: Tensor) -> tuple[object, ...]:
    scales = tensor.scales
    layout = scales and (scales.quant_type, scales.tile_rows, scales.tile_columns)
    return tensor.shape, tensor.quant_type, layout, tensor.factor is None, tensor.zeros is None
