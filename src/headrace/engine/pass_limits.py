"""How much of a prompt goes through the layers together.

A pass counts only once it is complete. A client that times out sooner, and tries again, would
never get anywhere, so the passes of its next try are shorter than what it had patience for.
"""

from collections import OrderedDict

from headrace.backends.placement import PAGE_TOKENS
from headrace.engine.request_state import RequestState

_REMEMBERED = 64


class PassLimits:
    def __init__(self, chunk: int, longest: int) -> None:
        self._chunk = chunk
        self._longest = longest
        self._by_prompt: OrderedDict[int, int] = OrderedDict()

    def of(self, generation: RequestState) -> int:
        if not self._by_prompt:
            return self._longest
        return self._by_prompt.get(_key(generation), self._longest)

    def note_cancelled(self, generation: RequestState, tokens_done: float) -> None:
        """Never so short that a prompt which was stopped at once takes far longer next time."""
        tokens = max(
            int(tokens_done) // 2,
            min(self.of(generation), generation.prompt_tokens) // 8,
            PAGE_TOKENS,
        )
        whole_chunks = tokens // self._chunk * self._chunk
        self._by_prompt[_key(generation)] = min(whole_chunks or tokens, self._longest)
        if len(self._by_prompt) > _REMEMBERED:
            self._by_prompt.popitem(last=False)


def _key(generation: RequestState) -> int:
    return hash(generation.cache_key(0, generation.prompt_tokens))
