"""A model's hyper-parameters, by their config.json names, from either container."""

from typing import Any

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import shown
from headrace.errors import ModelError

# Each follows the architecture's name and a dot.
GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "mtp_num_hidden_layers": "nextn_predict_layers",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_experts_per_tok": "expert_used_count",
    "norm_topk_prob": "expert_weights_norm",
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
# Settings that change results in ways no backend implements, with their harmless values.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "attn_output_gate": (True,),
    "attention.sliding_window": (0,),
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_weights_scale": (0, 1),
    "expert_gating_func": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scale_linear": (0, 1),
    "prism.hadamard.version": (),
}


class ModelConfig:
    """A name that is not in GGUF_KEYS is looked up as it is, in both containers."""

    def __init__(self, checkpoint: Checkpoint, architecture: str) -> None:
        self.architecture = architecture
        self._checkpoint = checkpoint
        self._config = dict(checkpoint.config)
        for section in ("text_config", "rope_scaling", "rope_parameters"):
            nested = self._config.get(section) or {}
            if not isinstance(nested, dict):
                raise self.invalid(section, "an object")
            self._config.update(nested)

    def get(self, name: str, default: Any = None) -> Any:
        if self._checkpoint.is_gguf:
            metadata = self._checkpoint.metadata
            value = metadata.get(self._key(name), metadata.get(name))
        else:
            value = self._config.get(name)
        return default if value is None else value

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value < 1 << 31:
            raise self.invalid(name, f"a whole number from {least} up")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.invalid(name, "a positive number")
        return float(value)

    @property
    def may_tie_head(self) -> bool:
        """A multimodal config can say so at either of its levels."""
        key = "tie_word_embeddings"
        return bool(self._checkpoint.is_gguf or self._checkpoint.config.get(key) or self.get(key))

    def invalid(self, name: str, expected: str) -> ModelError:
        value = self.get(name)
        found = "missing" if value is None else shown(value)
        return ModelError(
            f"{self._source} needs {expected} for {self._key(name)}, which is {found}. "
            "Download or convert the model again."
        )

    def unsupported(self, name: str) -> ModelError:
        return ModelError(
            f"{self._source} sets {self._key(name)} to {shown(self.get(name))}, which is not "
            "supported. Use a release of the model without it."
        )

    def refuse_unsupported(self) -> None:
        for name, neutral in NEUTRAL_VALUES.items():
            if self.get(name) not in (None, *neutral):
                raise self.unsupported(name)

    @property
    def _source(self) -> str:
        checkpoint = self._checkpoint
        return str(checkpoint.folder / "config.json" if checkpoint.folder else checkpoint.files[0])

    def _key(self, name: str) -> str:
        if not self._checkpoint.is_gguf or name in self._checkpoint.metadata:
            return name
        return f"{self.architecture}.{GGUF_KEYS.get(name, name)}"
