"""A model's hyper-parameters, from either container, with a record of which were read."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import shown
from headrace.errors import ModelError

Allowed = Mapping[str, tuple[object, ...]]

# Keys that change the results, with their harmless values. A family that implements one reads it.
NEUTRAL: Allowed = {
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "use_bidirectional_attention": (False,),
    "is_causal": (True,),
    "attention.sliding_window": (0,),
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "expert_weights_scale": (0, 1),
    "expert_gating_func": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scale_linear": (0, 1),
    "prism.hadamard.version": (),
}
# Keys of training, of other tools and of other modalities, and sizes that the tensors show.
HARMLESS = re.compile(
    r"""_.* | architectures | model_type | auto_map | (torch_)?dtype | transformers.* | unsloth.*
    | use_cache | cache_implementation | initializer_range | pretraining_tp | .*dropout | id2label
    | label2id | return_dict | router_(aux_loss_coef|jitter_noise) | output_router_logits
    | .*_token_(id|index) | (vision|audio|quantization)_config | mm_tokens_per_image | vision\..*
    | vocab_size | .*intermediate_size | num_(local_)?experts | .*feed_forward_length
    | expert_count | attention\.value_length | pooling_type | classifier\.output_labels""",
    re.VERBOSE,
)


class Key(NamedTuple):
    """What each container calls a setting. GGUF's name follows the architecture and a dot."""

    json: str = ""
    gguf: str = ""


class ModelConfig:
    def __init__(self, values: Mapping[str, Any], source: str, gguf_prefix: str | None) -> None:
        self.is_gguf = gguf_prefix is not None
        self._values = {name: value for name, value in values.items() if name}  # "" is no key
        self._source = source
        self._gguf_prefix = gguf_prefix
        self._read: set[str] = set()

    @classmethod
    def of(cls, checkpoint: Checkpoint, architecture: str, defaults: Mapping[str, Any]) -> Self:
        """`defaults` stand in for what a config.json leaves out."""
        if not checkpoint.folder:
            prefix, metadata = f"{architecture}.", checkpoint.metadata
            own = (key for key in metadata if key.startswith(prefix) or key in NEUTRAL)
            values = {key.removeprefix(prefix): metadata[key] for key in own}
            return cls(values, str(checkpoint.files[0]), prefix)
        values, source = dict(checkpoint.config), str(checkpoint.folder / "config.json")
        text = cls(values, source, None).section("text_config")
        values.pop("text_config", None)
        # A multimodal config can tie the head at either of its levels.
        tied = {key: True for key in ["tie_word_embeddings"] if values.get(key)}
        return cls({**defaults, **values, **text, **tied}, source, None)

    def over(self, values: Mapping[str, Any]) -> Self:
        """The same checks and messages for a part of config.json."""
        return type(self)(values, self._source, None)

    def has(self, key: Key) -> bool:
        """True for a null as well."""
        return self._name(key) in self._values

    def get(self, key: Key, default: Any = None) -> Any:
        self._read.add(self._name(key))
        value = self._values.get(self._name(key))
        return default if value is None else value

    def section(self, name: str) -> dict[str, Any]:
        if not isinstance(values := self.get(Key(name)) or {}, dict):
            raise self.invalid(Key(name), "an object")
        return values

    def count(self, key: Key, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if not _is_whole(value, least, 1 << 31):
            raise self.invalid(key, f"a whole number from {least} up")
        return int(value)

    def count_in(self, layer: int, key: Key, default: int | None = None) -> int:
        """For a key that may hold one number for each layer."""
        if not isinstance(values := self.get(key), list):
            return self.count(key, default)
        if layer >= len(values) or not _is_whole(values[layer], 1, 1 << 31):
            raise self.invalid(key, f"a whole number from 1 up in layer {layer}")
        return int(values[layer])

    def whole_numbers(self, key: Key) -> list[int]:
        """For a key that holds a list of them, or just one."""
        value = self.get(key)
        values = value if isinstance(value, list) else [value]
        if not values or not all(_is_whole(each, 0, 1 << 63) for each in values):
            raise self.invalid(key, "whole numbers")
        return values

    def flag_in(self, layer: int, key: Key, default: bool) -> bool:
        """For a key that holds one truth value for each layer."""
        if (values := self.get(key)) is None:
            return default
        try:
            return {0: False, 1: True}[values[layer]]
        except (LookupError, TypeError):
            raise self.invalid(key, f"true or false in layer {layer}") from None

    def number(self, key: Key, default: float | None = None) -> float:
        """The default is for an absent key. A null is refused, as transformers fails on one."""
        value = self.get(key, None if self.has(key) else default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.invalid(key, "a positive number")
        return float(value)

    def invalid(self, key: Key, expected: str) -> ModelError:
        value = self.get(key)
        found = shown(value) if value is not None else "null" if self.has(key) else "missing"
        return ModelError(
            f"{self._source} needs {expected} for {self._shown(self._name(key))}, which is "
            f"{found}. Download or convert the model again."
        )

    def unsupported(self, key: Key) -> ModelError:
        return ModelError(
            f"{self._source} sets {self._shown(self._name(key))} to {shown(self.get(key))}, which "
            "is not supported. Use a release of the model without it."
        )

    def account_for_unread(self, fixed: Allowed, ignored: Collection[str]) -> list[str]:
        """Refuse an unread key that is known to change the results. Returns a note on the rest."""
        unknown = []
        for name, value in self._values.items():
            if name in self._read or value is None:
                continue
            if (allowed := fixed.get(name, NEUTRAL.get(name))) is not None:
                if not isinstance(value, str | int | float) or value not in allowed:
                    raise self.unsupported(Key(name, name))
            elif value is not False and name not in ignored and not HARMLESS.fullmatch(name):
                unknown.append(shown(self._shown(name)))
        if not unknown:
            return []
        more = f" and {len(unknown) - 8} more" if len(unknown) > 8 else ""
        return [f"Settings that this architecture does not use: {', '.join(unknown[:8])}{more}."]

    def _name(self, key: Key) -> str:
        return key.gguf if self.is_gguf else key.json

    def _shown(self, name: str) -> str:
        return (self._gguf_prefix or "") + name


def _is_whole(value: object, least: int, limit: int) -> bool:
    return type(value) is int and least <= value < limit
