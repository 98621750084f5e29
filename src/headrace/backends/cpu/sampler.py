"""Drawing from logits that the engine has adjusted, whichever device computed them."""

from headrace.arrays import Floats
from headrace.backends.cpu.footprint import Workspace
from headrace.backends.cpu.memory import start_runner
from headrace.backends.sampling import SamplingMetadata


class HostSampler:
    """The fast twin of `sampling.draw_token`. Takes up to 8 bytes for each token id."""

    def __init__(self, vocabulary_size: int) -> None:
        self._runner = start_runner(Workspace(router=8 * vocabulary_size), threads=1)

    def __call__(self, logits: Floats, draw: SamplingMetadata) -> int:
        top_k = min(draw.top_k, len(logits))
        return self._runner.draw(
            logits, draw.temperature, top_k, draw.top_p, draw.min_p, draw.uniform
        )
