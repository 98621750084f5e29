"""What makes an expert cache behave on random weights as it does on real ones.

* The embeddings of token ids 1024..66559, the walk, form a drifting random process. Consecutive
  ids select experts with about the skew and reuse published for Qwen3.6-35B-A3B.
* Greedy decoding follows those ids in order, so every engine generates the same tokens.

The hidden vector has three parts: dimensions that every router reads, dimensions that identify
the token for the output head, and a few for each layer that the layer before it writes, which
keeps its routing from being fully predictable.
"""

from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.synthetic.quantise import quantise
from benchmarks.synthetic.tensors import Rng, Tensor, normal, random_blocks, rng_for

START, LENGTH = 1024, 65536
ROUTING, IDENTITY, PRIVATE_WIDTH = slice(0, 768), slice(768, 1408), 16
# Shares of the router logits' variance, and the two correlation times in tokens.
POPULARITY, TOPIC, RECENT, TOKEN, PRIVATE = 0.23, 0.27, 0.33, 0.11, 0.06
TOPIC_TOKENS, RECENT_TOKENS = 60, 2
SURE_HEAD = 0.04  # a deviation that gives the next id nearly all the probability


def drift(rng: Rng, tokens: float) -> np.ndarray:
    """Unit-variance noise along the walk that forgets itself after `tokens` steps."""
    keep = np.float32(np.exp(-1 / tokens))
    x = normal(rng, LENGTH, ROUTING.stop)
    x[1:] *= np.sqrt(1 - keep * keep)
    for t in range(1, LENGTH):
        x[t] += keep * x[t - 1]
    return x


def identities() -> np.ndarray:
    return normal(rng_for("identity"), LENGTH, IDENTITY.stop - IDENTITY.start)


@dataclass(frozen=True)
class Walk:
    vocabulary: int
    hidden: int

    def states(self, rng: Rng) -> np.ndarray:
        rows = np.zeros((LENGTH, self.hidden), np.float32)
        rows[:, IDENTITY] = identities()
        rows[:, ROUTING] = (
            POPULARITY**0.5 * normal(rng, 1, ROUTING.stop)
            + TOPIC**0.5 * drift(rng, TOPIC_TOKENS)
            + RECENT**0.5 * drift(rng, RECENT_TOKENS)
            + TOKEN**0.5 * normal(rng, LENGTH, ROUTING.stop)
        )
        return rows

    def table(
        self, rows: np.ndarray, std: float, type_: int, others_std: float, rng: Rng
    ) -> np.ndarray:
        """`rows` times `std` for the walk's ids, and random rows for the others."""
        data = random_blocks((self.vocabulary, self.hidden), type_, others_std, rng)
        rows *= std
        data[START : START + LENGTH] = quantise(rows, type_, std)
        return data

    def embedding(self, type_: int) -> Tensor:
        def make(rng: Rng) -> np.ndarray:
            return self.table(self.states(rng), 1.0, type_, 0.8, rng)

        return Tensor("token_embd.weight", (self.vocabulary, self.hidden), type_, make)

    def head(self, type_: int, std: float = SURE_HEAD) -> Tensor:
        def make(rng: Rng) -> np.ndarray:
            rows = normal(rng, LENGTH, self.hidden)
            rows[:, IDENTITY] = np.roll(identities(), 1, axis=0)
            return self.table(rows, std, type_, std, rng)

        return Tensor("output.weight", (self.vocabulary, self.hidden), type_, make)

    def router(self, layer: int, experts: int, type_: int = Type.F32) -> Tensor:
        def make(rng: Rng) -> np.ndarray:
            weights = np.zeros((experts, self.hidden), np.float32)
            weights[:, ROUTING] = normal(rng, experts, ROUTING.stop) / ROUTING.stop**0.5
            weights[:, self._private(layer)] = normal(rng, experts, PRIVATE_WIDTH)
            weights[:, self._private(layer)] *= (PRIVATE / PRIVATE_WIDTH) ** 0.5
            return gguf.quantize(0.5 * weights, type_)

        return Tensor("ffn_gate_inp.weight", (experts, self.hidden), type_, make)

    def output_gains(self, layer: int, private: float, others: float) -> np.ndarray:
        """A column: `private` should bring the next layer's own dimensions to unit variance."""
        gains = np.full((self.hidden, 1), others, np.float32)
        gains[self._private(layer + 1)] = private
        return gains

    def _private(self, layer: int) -> slice:
        start = IDENTITY.stop + layer * PRIVATE_WIDTH % (self.hidden - IDENTITY.stop)
        return slice(start, start + PRIVATE_WIDTH)
