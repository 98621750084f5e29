"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from functools import partial

from headrace.checkpoint.tensor import Tensor
from headrace.errors import ModelError
from headrace.layers.ops import Activation, MoE
from headrace.layers.values import Value
from headrace.models.decoder import Decoder
from headrace.models.loader import Name, WeightLoader
from headrace.models.parts import ATTENTION_NORM, attention, experts, router, window_of
from headrace.models.rope import rope


class GptOss(Decoder):
    gguf_names = ("gpt-oss",)
    model_types = ("gpt_oss",)
    defaults = {
        "attention_bias": True,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    fixed = {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}
    ignored = ("experts_per_token", "initial_context_length")  # other keys repeat these

    def layer(self, w: WeightLoader, h: Value) -> Value:
        h += attention(
            self,
            w,
            self.norm(w, ATTENTION_NORM)(h),
            rope=partial(rope, truncate=False),
            window=window_of(self, w.index, w.index % 2 == 0),
            sinks=Name("attn_sinks.weight", "sinks"),
        )
        x = self.norm(w, Name("post_attention_norm", "post_attention_layernorm"))(h)
        return h + self.moe(w.within(Name(safetensors="mlp")))(x)

    def moe(self, w: WeightLoader) -> MoE:
        gate = router(self, w, Name("ffn_gate_inp", "router"), bias=True)
        if not self.is_gguf:
            _require_mxfp4(w.take(Name(safetensors="experts.down_proj"), None, None, None))
        matrices = experts(w, gate)
        width = matrices.gate[0].shape[0]
        gate_up = Name("ffn_gate_up_exps.bias", "experts.gate_up_proj_bias")
        rows = {gate_up: 2 * width}
        if self.is_gguf and not w.has(gate_up):
            rows = {Name("ffn_gate_exps.bias"): width, Name("ffn_up_exps.bias"): width}
        rows[Name("ffn_down_exps.bias", "experts.down_proj_bias")] = self.hidden
        biases = tuple(w.plain(name, len(matrices), count) for name, count in rows.items())
        # llama.cpp's converter takes the gate's rows and the up product's apart.
        activation = Activation("swiglu_oai", alternating=not self.is_gguf)
        return MoE(w.index, gate, matrices, activation, biases=biases)


def _require_mxfp4(stack: Tensor) -> None:
    if not stack.scales:
        raise ModelError(
            f"{stack.name} is in {stack.quant_type.name}, where gpt-oss stores its experts "
            "transposed, which is not supported. Use the MXFP4 release or a GGUF file."
        )
