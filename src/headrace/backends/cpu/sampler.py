"""Drawing a token with the CPU's kernels."""

from headrace.arrays import Floats
from headrace.backends import sampling
from headrace.backends.cpu import _kernels
from headrace.backends.sampling import SamplingMetadata


def draw_token(runner: _kernels.Runner, logits: Floats, draw: SamplingMetadata) -> int:
    """The fast twin of `sampling.draw_token`, which keeps the rarer filters to itself. Takes
    8 bytes of the runner's router buffer for each token id."""
    rare = draw.top_n_sigma > 0 or draw.typical_p < 1 or draw.xtc_threshold < 1
    if rare or draw.last_temperature != 1:
        return sampling.draw_token(logits, draw)
    top_k = min(draw.top_k, len(logits))
    return runner.draw(logits, draw.temperature, top_k, draw.top_p, draw.min_p, draw.uniform)
