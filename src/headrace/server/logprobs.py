"""A token's logprobs, as the protocols write them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from headrace.frontend.events import Scored
from headrace.server.http.replies import dumps

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_REMEMBERED_TOKENS = 2048


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)


def scored_entry(score: Scored, bytes_of: Callable[[int], bytes]) -> dict[str, Any]:
    """A token and its alternatives, as OpenAI's chat, Ollama and llama.cpp all list them."""
    own, *others = (
        _named(bytes_of(token)) | {"logprob": finite(logprob)} for token, logprob in score.pairs
    )
    return own | {"top_logprobs": others}


def scored_json(score: Scored, bytes_of: Callable[[int], bytes]) -> str:
    """`scored_entry` as text, for streams, at a third of the cost."""
    own, *others = [
        f"{_opening(bytes_of(token))}{max(logprob, _LEAST_LOGPROB)!r}"
        for token, logprob in score.pairs
    ]
    return f'{own},"top_logprobs":[{"},".join(others)}{"}" if others else ""}]}}'


def _named(data: bytes) -> dict[str, Any]:
    return {"token": data.decode(errors="replace"), "bytes": list(data)}


@lru_cache(_REMEMBERED_TOKENS)
def _opening(data: bytes) -> str:
    return f'{dumps(_named(data))[:-1]},"logprob":'
