"""What `Convolution` computes."""

import numpy as np

from headrace.arrays import Floats
from headrace.backends.protocol import Span
from headrace.backends.reference.elementwise import Read
from headrace.backends.reference.maths import silu
from headrace.backends.reference.stores import ReferenceStore
from headrace.layers.ngrams import Convolution


def convolve(op: Convolution, read: Read, store: ReferenceStore, span: Span, x: Floats) -> Floats:
    slots = store.data.view(np.float32).reshape(-1, op.reach, op.width())
    recent = slots[span.state] if span.start else np.zeros_like(slots[0])
    outputs = np.empty_like(x)
    for token in range(span.length):
        window = np.vstack([recent, x[token]])
        outputs[token] = silu((window[:: op.dilation] * read(op.weight).T).sum(axis=0))
        recent = slots[span.trail[token] if span.trail else span.state] = window[1:]
    return outputs
