"""What the operations of layers/streams.py compute."""

import numpy as np

from headrace.arrays import Floats
from headrace.backends.reference.maths import sigmoid
from headrace.layers.streams import GateStreams, InjectStreams, MixStreams


def apply(op: MixStreams | InjectStreams | GateStreams, *inputs: Floats) -> Floats:
    shape = len(inputs[0]), op.count, -1
    result: Floats
    match op:
        case MixStreams():
            streams, gates = inputs
            result = (sigmoid(gates) * streams).reshape(shape).mean(axis=1)
        case InjectStreams():
            streams, x, logits = inputs
            result = streams.reshape(shape) + 2 * sigmoid(logits[:, -op.count :, None]) * x[:, None]
        case GateStreams():
            keys, queries, x = inputs
            match = (keys * queries).reshape(shape).sum(axis=2, keepdims=True) * x.shape[1] ** -0.5
            result = sigmoid(np.sign(match) * np.sqrt(np.maximum(abs(match), 1e-6))) * x[:, None]
    return result.reshape(len(result), -1)
