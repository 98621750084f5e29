"""Finding Qwen4's table of n-grams, and the constants of its hash, in either container."""

from collections.abc import Callable
from functools import cache
from itertools import count, takewhile

import numpy as np

from headrace.checkpoint.damage import damaged
from headrace.layers.ngrams import HashConstants, Longs, NgramEmbedding
from headrace.layers.ops import Embedding
from headrace.models.config import Key
from headrace.models.decoder import Decoder
from headrace.models.loader import Name, WeightLoader

SEPARATOR = Key("eos_token_id", "ple.eos_token_id")
LONGEST = Key("ngram_size", "ple.ngram_size")
MOST_TOKENS = 16


def ngram_embedding(model: Decoder, w: WeightLoader) -> NgramEmbedding:
    """`w` has the tensors of the layer's n-gram module."""
    config, w = model.config, w.within(Name(safetensors="ple_embedding"))
    if (longest := config.count(LONGEST, 3, least=2)) > MOST_TOKENS:
        raise config.invalid(LONGEST, f"at most {MOST_TOKENS}")
    heads = (longest - 1) * config.count(Key("heads_per_ngram", "ple.heads_per_ngram"), 8)
    shards = _shards(model.weights if model.is_gguf else w)
    rows = sum(shard.table.shape[0] for shard in shards)

    def stored(gguf: str, safetensors: str, length: int) -> Callable[[], Longs]:
        if not model.is_gguf:
            return w.integers(Name(safetensors=safetensors), length)
        if len(values := config.whole_numbers(Key(gguf=gguf))) != length:
            raise config.invalid(Key(gguf=gguf), f"{length} numbers")
        return lambda: np.array(values, np.int64)

    readers = (
        stored("ple.layer_multipliers", "layer_multipliers", longest),
        stored("ple.head_vocab_sizes", "ngram_heads_vocab_sizes", heads),
        stored("ple.head_offsets", "ngram_heads_offsets", heads),
    )

    @cache
    def constants() -> HashConstants:
        _, sizes, offsets = found = HashConstants(*(read() for read in readers))
        if not ((sizes > 0) & (offsets >= 0) & (offsets <= rows - sizes)).all():
            raise damaged(shards[0].table.data.path, "its n-gram heads lie outside their table")
        return found

    # Of several, transformers takes the first.
    return NgramEmbedding(shards, heads, longest, config.whole_numbers(SEPARATOR)[0], constants)


def _shards(w: WeightLoader) -> tuple[Embedding, ...]:
    numbered = (Name(safetensors=f"ngram_embedding.shard_{index}.weight") for index in count())
    whole = Name("per_layer_token_embd", "ngram_embedding").dot("weight")
    names = [*takewhile(w.has, numbered)] or [whole]
    width = w.take(names[0], None, None).shape[1]
    tables = [w.take(name, None, width) for name in names]
    if tables[0].scales:
        raise w.unreadable(tables[0].name, "has scales apart from its rows")
    return tuple(map(Embedding, tables))
