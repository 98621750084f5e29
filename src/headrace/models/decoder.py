"""What every family starts from: an embedding, a stack of layers and a head."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.pooling import read_pooling
from headrace.errors import ModelError
from headrace.layers.ops import Embedding, Linear, RMSNorm
from headrace.layers.values import Value
from headrace.models.config import Allowed, Key, ModelConfig
from headrace.models.loader import Name, WeightLoader
from headrace.models.model import MTP, Model

LAYERS = Key("num_hidden_layers", "block_count")
MTP_LAYERS = Key("mtp_num_hidden_layers", "nextn_predict_layers")
CONTEXT = Key("max_position_embeddings", "context_length")
TIED = Key("tie_word_embeddings")
LM_HEAD = Name("output", "lm_head")


class Decoder(ABC):
    """A family writes `layer`, and overrides whatever else it does differently."""

    gguf_names: ClassVar[tuple[str, ...]] = ()  # its general.architecture
    model_types: ClassVar[tuple[str, ...]] = ()  # its model_type in config.json
    defaults: ClassVar[Mapping[str, Any]] = {}  # transformers' own, for keys that are left out
    fixed: ClassVar[Allowed] = {}  # keys that it defines but are implemented for these values only
    ignored: ClassVar[tuple[str, ...]] = ()  # keys that it defines, and that change nothing
    norms_add_one: ClassVar[bool] = False  # as trained; llama.cpp's converter adds it to them
    # What that converter reorders, which an adapter from the other container must follow too.
    pairs_rope_rows: ClassVar[bool] = False  # queries and keys, so that RoPE's pairs are neighbours
    tiles_heads: ClassVar[bool] = False  # the delta nets' value heads

    def __init__(self, checkpoint: Checkpoint, architecture: str) -> None:
        self.checkpoint = checkpoint
        self.architecture = architecture
        self.is_gguf = checkpoint.is_gguf
        self.config = ModelConfig.of(checkpoint, architecture, self.defaults)
        self.weights = WeightLoader(checkpoint)
        self.pooling = read_pooling(checkpoint)
        self.hidden = self.config.count(Key("hidden_size", "embedding_length"))
        epsilon = Key("rms_norm_eps", "attention.layer_norm_rms_epsilon")
        self.epsilon = self.config.number(epsilon, 1e-6)
        self.depth = self._count_layers()
        self.stretched_context = 0  # what YaRN reaches, which a config need not repeat
        self.table = self.weights.plain(
            Name("token_embd", "embed_tokens").dot("weight"), None, self.hidden
        )

    @classmethod
    def fits(cls, checkpoint: Checkpoint) -> bool:
        """Whether a checkpoint that has one of its names is its own."""
        return True

    def embed(self) -> Value:
        return Embedding(self.table)()

    @abstractmethod
    def layer(self, w: WeightLoader, h: Value) -> Value:
        """From one layer's input to its output. `w` has that layer's tensors."""

    def final_norm(self, h: Value) -> Value:
        return self.norm(self.weights, Name("output_norm", "norm"))(h)

    def lm_head(self) -> Linear:
        may_tie = self.config.get(TIED) or self.is_gguf
        if may_tie and not self.weights.has(LM_HEAD.dot("weight")):
            self.weights.modules[self.table] = LM_HEAD
            return Linear(self.table)
        return self.weights.linear(LM_HEAD, self.table.shape[0], self.hidden)

    def head(self, x: Value) -> Value:
        return self.lm_head()(x)

    def mtp(self, normalised: Value) -> MTP | None:
        """`normalised` is what the head reads. None if the file has no such block."""
        return None

    def norm(self, w: WeightLoader, name: Name, width: int | None = None) -> RMSNorm:
        weight = w.plain(name.dot("weight"), width or self.hidden)
        return RMSNorm(weight, self.epsilon, float(self.norms_add_one and not self.is_gguf))

    def build(self) -> Model:
        streams = [self.embed()]
        for index in range(self.depth):
            streams.append(self.layer(self.weights.layer(index), streams[-1]))
        normalised = self.final_norm(streams[-1])
        context = max(self.config.count(CONTEXT), self.stretched_context)
        model = Model(self.architecture, context, tuple(streams[1:]), normalised, self.is_gguf)
        model = replace(model, pooling=self.pooling)
        model = self._with_head(model) if model.generates else self._without_head(model)
        notes = self.config.account_for_unread(self.fixed, self.ignored)
        self.weights.refuse_leftovers()
        return replace(model, notes=tuple(notes))

    def _with_head(self, model: Model) -> Model:
        normalised = model.logits
        model = replace(model, logits=self.head(normalised))
        try:
            return replace(model, mtp=self.mtp(normalised))
        except ModelError as error:  # the model's own answers do not depend on the block
            return replace(model, mtp_problem=f"The MTP block cannot be used. {error}")

    def _without_head(self, model: Model) -> Model:
        self.config.get(TIED)  # so that it is not reported as unknown
        if self.weights.has(LM_HEAD.dot("weight")):
            self.weights.take(LM_HEAD.dot("weight"), None, self.hidden)
        if not (self.pooling and self.pooling.task == "rerank"):
            return model
        # llama.cpp's converter writes the rows of "yes" and "no"; transformers' has one label.
        rows = 2 if self.is_gguf else 1
        classifier = self.weights.take(Name("cls.output", "score").dot("weight"), rows, self.hidden)
        return replace(model, classifier=classifier)

    def _count_layers(self) -> int:
        depth, extra = self.config.count(LAYERS), self.config.count(MTP_LAYERS, 0, least=0)
        if not (self.is_gguf and extra):
            return depth
        if extra >= depth:
            raise self.config.invalid(LAYERS, "more blocks than the MTP's")
        self.weights.ignore_layers_from(depth - extra)
        return depth - extra
