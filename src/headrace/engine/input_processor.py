"""Checking a request against the model and the context, on the thread that submits it."""

import operator
from collections.abc import Iterable
from numbers import Integral

from headrace.backends.sampling import MOST_LOGPROBS
from headrace.engine.cache import scores
from headrace.engine.model_runner import ModelRunner
from headrace.engine.request_state import RequestState
from headrace.engine.requests import Listener, Request
from headrace.engine.sampling.sampler import Sampler
from headrace.errors import ContextLengthError, PromptTooLongError, RequestError


def require_context(prompt_tokens: int, context: int) -> None:
    if prompt_tokens > context:
        raise PromptTooLongError(str(prompt_tokens), context)


class InputProcessor:
    def __init__(self, runner: ModelRunner, context: int) -> None:
        self._runner = runner
        self._model = runner.model
        self._context = context

    def require_room(self, prompt_tokens: int) -> None:
        if prompt_tokens > (trained := self._model.trained_context):
            raise ContextLengthError(
                f"The prompt has {prompt_tokens} tokens, but the model was trained on a context "
                f"of {trained}. Shorten it."
            )
        require_context(prompt_tokens, self._context)

    def accept(self, request: Request, listener: Listener, in_step: bool) -> RequestState:
        if not (self._model.generates or request.pools):
            raise RequestError(
                "This is an embedding model or a reranker, which cannot generate text. Use "
                "/v1/embeddings, /v1/rerank, LLM.embed or LLM.rerank."
            )
        self.require_room(len(request.prompt))
        prompt = self._token_ids(request.prompt, "The prompt")
        if not prompt:
            raise RequestError("The prompt is empty; give at least one token.")
        if request.images and not (self._runner.encoder and request.images[-1].end < len(prompt)):
            raise RequestError("Images need a model that reads them, and a token after the last.")
        self._check_options(request)
        # The last token drawn is never read back, so even a full context has room for one.
        room = max(1, self._context - len(prompt))
        wanted = room + 1 if request.max_tokens is None else int(request.max_tokens)
        sampler = Sampler(request, prompt)
        return RequestState(
            request,
            listener,
            sampler,
            prompt,
            len(prompt),
            min(room, wanted),
            in_step,
            context_bound=wanted > room,
            scores=scores.new_table(request, self._model.vocabulary_size),
        )

    def _check_options(self, request: Request) -> None:
        self._token_ids(request.forced, "The forced reply")
        self._token_ids(request.sampling.logit_bias, "logit_bias")
        if request.min_tokens:
            self._token_ids(request.stop_ids, "The list of stop tokens")
        for word in request.bad_words:
            if not self._token_ids(word, "bad_words"):
                raise RequestError("bad_words must not hold an empty word.")
        for name in ("max_tokens", "min_tokens", "logprobs", "prompt_logprobs"):
            value = getattr(request, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= 0):
                raise RequestError(f"{name} must be a whole number, 0 or more, not {value!r}.")
        if (request.logprobs or 0) > MOST_LOGPROBS:
            raise RequestError(f"logprobs must be at most {MOST_LOGPROBS}, not {request.logprobs}.")

    def _token_ids(self, values: Iterable[int], what: str) -> list[int]:
        try:
            ids = list(map(operator.index, values))
        except TypeError:
            raise RequestError(f"{what} must hold whole numbers as token ids.") from None
        size = self._model.vocabulary_size
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise RequestError(f"{what} has token id {token}; ids run from 0 to {size - 1}.")
        return ids
