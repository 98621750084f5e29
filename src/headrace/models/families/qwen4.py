"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5's blocks between several residual streams, with sparse
attention and an optional table of n-grams."""

from collections.abc import Callable
from dataclasses import replace

from headrace.layers.caches import IndexKeys
from headrace.layers.elementwise import GroupedRMSNorm, Slice, Unary
from headrace.layers.ngrams import Convolution
from headrace.layers.ops import Attention, Concat, Embedding, MergedLinear
from headrace.layers.sparse import Indexer, SparseAttention
from headrace.layers.streams import GateStreams, InjectStreams, MixStreams
from headrace.layers.values import Value
from headrace.models.config import Key
from headrace.models.families.qwen35 import Qwen35
from headrace.models.loader import Name, WeightLoader
from headrace.models.model import MTP
from headrace.models.ngram_table import ngram_embedding

STREAMS = Key("hc_count", "hyper_connection.count")
BLOCK = Key("indexer_compress_ratio", "attention.compress_ratios")
BUDGET = Key("indexer_budget", "attention.indexer.top_k")
OUTPUT_GATE = Key("output_gate_type")
FINAL_MIXER = "hyper_connection_mixer"
CONNECTION_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}


class Qwen4(Qwen35):
    gguf_names = ("qwen4exp",)
    model_types = tuple(
        f"qwen4{kind}{part}" for kind in ("", "_moe", "_exp") for part in ("", "_text")
    )
    defaults = {"hc_count": 4, "indexer_budget": 2048, "indexer_compress_ratio": 4}
    fixed = {"attn_output_gate": (True,), "indexer_kv_heads": (1,)}
    # The tensors show these, and how the hash constants came about does not matter.
    ignored = (
        *Qwen35.ignored, "hc_lowrank", "hyper_connection.low_rank", "indexer_n_heads",
        "indexer_head_dim", "attention.indexer.head_count", "attention.indexer.key_length",
        "ple_layer_ids", "ple.layers", "ple_embed_dim", "embedding_length_per_layer_input",
        "ple_conv_kernel_size", "ngram_size", "heads_per_ngram", "ngram_vocab_size_base", "seed",
        "make_ngram_vocab_size_divisible_by", "split_ngram_parts", "number_of_conv_states",
        "mtp", "num_mtp_layers", "mtp_layer_types",
    )  # fmt: skip

    @property
    def streams(self) -> int:
        if (count := self.config.count(STREAMS, least=2)) > 64:
            raise self.config.invalid(STREAMS, "at most 64")
        return count

    def embed(self) -> Value:
        return Concat()(*[super().embed()] * self.streams)

    def layer(self, w: WeightLoader, h: Value) -> Value:
        if w.has(Name("ple_key", "ple.key_proj").dot("weight")):
            h = self.add_ngrams(w.within(Name(safetensors="ple")), h)
        h = self.connect(w, Name("hc_attn", "attn_hyper_connection"), h, self.mixer)
        return self.connect(w, Name("hc_ffn", "mlp_hyper_connection"), h, self.feed_forward)

    def final_norm(self, h: Value) -> Value:
        self._last_streams = h
        return self.read(self.weights, Name("output_hc", FINAL_MIXER), h)[0]

    def connect(
        self, w: WeightLoader, name: Name, h: Value, block: Callable[[WeightLoader, Value], Value]
    ) -> Value:
        x, logits = self.read(w, name, h, injects=True)
        return InjectStreams(self.streams)(h, block(w, x), logits)

    def read(
        self, w: WeightLoader, name: Name, h: Value, *, injects: bool = False
    ) -> tuple[Value, Value]:
        """A block's input, and a row that ends in the logits for adding its output."""
        norm, down, up, inject = (
            Name(f"{name.gguf}_{own}", f"{name.safetensors}.{other}")
            for own, other in CONNECTION_PARTS.items()
        )
        normalised, widen = self.stream_norm(w, norm)(h), w.linear(up, h.width, None)
        rank = widen.weight.shape[1]
        rows = {down: rank, inject: self.streams} if injects else {down: rank}
        parts = w.linears(rows, h.width, fused=Name(f"{name.gguf}_down_inject"))
        low = MergedLinear(tuple(replace(p, scale=1 / self.streams) for p in parts))(normalised)
        gates = widen(Unary("silu")(Slice(0, rank)(low)))
        return MixStreams(self.streams)(normalised, gates), low

    def stream_norm(self, w: WeightLoader, name: Name) -> GroupedRMSNorm:
        norm = self.norm(w, name, self.streams * self.hidden)
        return GroupedRMSNorm(self.hidden, norm.epsilon, norm.weight, norm.offset)

    def add_ngrams(self, w: WeightLoader, h: Value) -> Value:
        table = ngram_embedding(self, w)
        rows = table()
        keys = w.linear(Name("ple_key", "key_proj"), h.width, rows.width)(rows)
        gated = GateStreams(self.streams)(
            self.stream_norm(w, Name("ple_norm_key", "norm_key"))(keys),
            self.stream_norm(w, Name("ple_norm_query", "norm_query"))(h),
            w.linear(Name("ple_value", "value_proj"), self.hidden, rows.width)(rows),
        )
        taps = self.config.count(Key("ple_conv_kernel_size", "ple.conv_kernel"), 4, least=2)
        weight = w.plain(Name("ple_conv1d", "conv1d").dot("weight"), h.width, taps)
        normalised = self.stream_norm(w, Name("ple_norm_conv", "norm_conv"))(gated)
        return h + (Convolution(weight, table.longest)(normalised) + gated)

    def renormalises(self) -> bool:
        return bool(self.config.get(Key("norm_topk_prob"), True))

    def sigmoid_gate(self) -> bool:
        """GGUF has no key for it, and llama.cpp takes the sigmoid."""
        kind = self.config.get(OUTPUT_GATE, "sigmoid" if self.is_gguf else "silu")
        if kind not in ("sigmoid", "silu"):
            raise self.config.unsupported(OUTPUT_GATE)
        return bool(kind == "sigmoid")

    def attention(self, w: WeightLoader, x: Value) -> Value:
        output = super().attention(w, x)
        (heads,) = output.inputs
        dense = heads.op
        assert isinstance(dense, Attention)
        w = w.within(Name("indexer", "self_attn.indexer"))
        query_norm, key_norm = Name("q_norm", "q_layernorm"), Name("k_norm", "k_layernorm")
        head_dim = w.plain(key_norm.dot("weight"), None).shape[0]
        parts = [w.linear(Name("q_proj", "index_qk_proj"), None, x.width)]
        if self.is_gguf:
            parts.append(w.linear(Name("k_proj"), head_dim, x.width))
        projected = MergedLinear(tuple(parts))(x)
        count, spare = divmod(projected.width, head_dim)
        if spare or count < 2 or head_dim < 2 * len(dense.rope.frequencies):
            raise w.unreadable(parts[0].weight.name, f"does not fit index heads of {head_dim}")
        block, top_blocks = self._blocks()
        norms = (self.norm(w, name, head_dim) for name in (query_norm, key_norm))
        indexer = Indexer(count - 1, IndexKeys(head_dim, block), top_blocks, dense.rope, *norms)
        return output.op(SparseAttention(dense, indexer)(*heads.inputs, indexer(projected)))

    def _blocks(self) -> tuple[int, int]:
        """The tokens in a block, and how many blocks are chosen."""
        if self.is_gguf:
            # One for each layer, with 0 for the delta nets. llama.cpp's converter writes 0 for all
            # where transformers has renamed the other layers to `indexed_attention`.
            sizes = set(self.config.whole_numbers(BLOCK)) - {0} or {self.defaults[BLOCK.json]}
            if len(sizes) != 1:
                raise self.config.invalid(BLOCK, "one size of block")
        block = sizes.pop() if self.is_gguf else self.config.count(BLOCK)
        top_blocks, spare = divmod(self.config.count(BUDGET), block)
        if spare:
            raise self.config.invalid(BUDGET, f"whole blocks of {block}")
        return block, top_blocks

    def mtp(self, normalised: Value) -> MTP | None:
        """The block reads the streams before they are mixed, and so does its next draft."""
        w, own = self.mtp_weights()
        if not own.has(Name("eh_proj", "fc_hidden").dot("weight")):
            return None
        size, before = self.hidden, self._last_streams
        token = self.norm(own, Name("enorm", "pre_fc_norm_embedding"))(Embedding(self.table)())
        state = self.stream_norm(own, Name("hnorm", "pre_fc_norm_hidden"))(before)
        streams = [Slice(first, size)(state) for first in range(0, state.width, size)]
        if self.is_gguf:
            combine = own.linear(Name("eh_proj"), size, 2 * size)
            streams = [combine(Concat()(token, stream)) for stream in streams]
        else:
            token = own.linear(Name(safetensors="fc_embedding"), size, size)(token)
            project = own.linear(Name(safetensors="fc_hidden"), size, size)
            streams = [token + project(stream) for stream in streams]
        after = self.layer(w, Concat()(*streams))
        return MTP(before, self.head(self.read(own, Name("hc_head", FINAL_MIXER), after)[0]), after)
