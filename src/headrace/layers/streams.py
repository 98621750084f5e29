"""Hyper-connections: a residual of several streams side by side, which blocks read and add to."""

from dataclasses import dataclass

from headrace.layers.values import Op


@dataclass(frozen=True, eq=False)
class MixStreams(Op):
    """From (streams, gates), the mean over the streams of sigmoid(gates) * streams."""

    count: int

    def width(self, *inputs: int) -> int:
        streams, gates = inputs
        assert streams == gates and streams % self.count == 0
        return streams // self.count


@dataclass(frozen=True, eq=False)
class InjectStreams(Op):
    """From (streams, x, logits): stream s gains 2 * sigmoid(l_s) * x, where l is the last `count`
    of the logits."""

    count: int

    def width(self, *inputs: int) -> int:
        streams, x, _ = inputs
        assert streams == self.count * x
        return streams


@dataclass(frozen=True, eq=False)
class GateStreams(Op):
    """From (keys, queries, x), with a key and a query for each stream: stream s is x times the
    sigmoid of the signed square root of `key . query / sqrt(width)`."""

    count: int

    def width(self, *inputs: int) -> int:
        keys, queries, x = inputs
        assert keys == queries == self.count * x
        return keys
