"""From texts to the prompts of an embedding model or a reranker, and from its outputs to vectors
and scores."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from headrace.arrays import Floats
from headrace.checkpoint.damage import shown
from headrace.checkpoint.pooling import QWEN_INSTRUCTION, Pooling
from headrace.checkpoint.values import read_floats
from headrace.errors import ModelError, PromptTooLongError, RequestError
from headrace.frontend.processor import Processor
from headrace.models import Model

_FIELD = re.compile(r"\{query\}|\{document\}|" + re.escape(QWEN_INSTRUCTION))
_KINDS = {"embed": "an embedding model", "rerank": "a reranker"}
_EXAMPLES = {"embed": "Qwen3-Embedding", "rerank": "Qwen3-Reranker"}
_LEAST_NORM = 1e-12  # as in PyTorch


@dataclass(frozen=True)
class PoolingJob:
    prompts: list[list[int]]
    mean: bool
    width: int  # of each result
    finish: Callable[[Floats], Floats]  # from a prompt's pooled output to its result

    @property
    def tokens(self) -> int:
        return sum(map(len, self.prompts))


class Pooler:
    """Slow for long inputs, and safe to call from several threads."""

    def __init__(self, model: Model, processor: Processor, most_tokens: float = math.inf) -> None:
        """`most_tokens` bounds the sum of a job's prompts."""
        self._model = model
        self._processor = processor
        self._most_tokens = most_tokens
        self._classifier = read_floats(model.classifier) if model.classifier else None

    def embedding(
        self,
        inputs: Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        normalise: bool | None = None,
    ) -> PoolingJob:
        """Token ids are read as they are. None leaves a choice to the model's files."""
        pooling, whole = self._require("embed"), self._model.logits.width
        width = min(pooling.dimensions or whole, whole) if dimensions is None else dimensions
        if not (isinstance(width, Integral) and 0 < width <= whole):
            raise RequestError(f"dimensions must be from 1 to {whole}, not {shown(width)}.")
        if prompt_name is not None and prompt_name not in pooling.prompts:
            known = f"it has {shown(list(pooling.prompts))}" if pooling.prompts else "it has none"
            raise RequestError(f"The model has no prompt named {shown(prompt_name)}; {known}.")
        prompt = pooling.default_prompt if prompt_name is None else pooling.prompts[prompt_name]
        normalises = pooling.normalises if normalise is None else normalise

        def tokens_of(given: str | Sequence[int]) -> list[int]:
            if not isinstance(given, str):
                return self._given_ids(given)
            if pooling.chat_options is None:
                return self._plain(prompt + given, truncate)
            return self._chat(pooling, prompt, {"user": given})

        def finish(pooled: Floats) -> Floats:
            vector = pooled[:width]
            return (
                vector / max(float(np.linalg.norm(vector)), _LEAST_NORM) if normalises else vector
            )

        return PoolingJob(self._prompts(tokens_of, inputs), pooling.mean, int(width), finish)

    def reranking(
        self, query: str, documents: Iterable[str], instruction: str | None = None
    ) -> PoolingJob:
        """Each result is one probability."""
        pooling, classifier = self._require("rerank"), self._classifier
        labels, template = list(map(self._label, pooling.labels)), pooling.pair_template
        if instruction and template and QWEN_INSTRUCTION not in template:
            raise RequestError("The model's template has no place for an instruction; give none.")

        def tokens_of(document: str) -> list[int]:
            if not all(isinstance(text, str) for text in (query, document, instruction or "")):
                raise RequestError("The query, the documents and the instruction must be strings.")
            if template is None:
                pair = {"query": query, "document": document}
                return self._chat(pooling, instruction or pooling.default_prompt, pair)
            return self._filled(template, query, document, instruction or QWEN_INSTRUCTION)

        def finish(pooled: Floats) -> Floats:
            logits = pooled[labels] if classifier is None else classifier @ pooled
            odds = float(logits[0] - logits[1:].sum())
            return np.array([np.exp(-np.logaddexp(0, -odds))], np.float32)

        return PoolingJob(self._prompts(tokens_of, documents), False, 1, finish)

    def _require(self, task: str) -> Pooling:
        pooling = self._model.pooling
        if pooling is None or pooling.task != task:
            kind = _KINDS[pooling.task] if pooling else "a language model"
            raise RequestError(
                f"This {self._model.architecture} model is {kind}, and not {_KINDS[task]}. "
                f"Use one such as {_EXAMPLES[task]}."
            )
        return pooling

    def _prompts(
        self, tokens_of: Callable[[Any], list[int]], inputs: Iterable[Any]
    ) -> list[list[int]]:
        """All are checked first, so that a mistake in a late one wastes no work."""
        prompts, total = [], 0
        for index, given in enumerate(inputs):
            try:
                prompts.append(tokens_of(given))
                if not prompts[-1]:
                    raise RequestError("It is empty; give at least one token.")
            except RequestError as error:
                error.args = (f"Input {index}: {error}",)
                raise
            if (total := total + len(prompts[-1])) > self._most_tokens:
                raise RequestError(f"The inputs have over {self._most_tokens} tokens; send fewer.")
        return prompts

    def _given_ids(self, ids: Sequence[int]) -> list[int]:
        size = self._model.vocabulary_size
        if not isinstance(ids, Sequence | np.ndarray):
            raise RequestError("Give a list of texts, or of lists of token ids.")
        if len(ids) > self._processor.context:
            raise PromptTooLongError(str(len(ids)), self._processor.context)
        if not all(isinstance(token, Integral) and 0 <= int(token) < size for token in ids):
            raise RequestError(f"Token ids are whole numbers from 0 to {size - 1}.")
        return list(map(int, ids))

    def _plain(self, text: str, truncate: bool) -> list[int]:
        processor = self._processor
        tokenizer = processor.text.tokenizer
        ending = [] if tokenizer.appended is None else [tokenizer.appended]
        if truncate:
            room, text = processor.context - len(ending), text[: processor.most_characters]
            return tokenizer.encode_start(text, room) + ending
        return self._given_ids(processor.encode(text) + ending)

    def _chat(self, pooling: Pooling, prompt: str, texts: Mapping[str, str]) -> list[int]:
        """`texts` are by role."""
        processor, options = self._processor, pooling.chat_options or {}
        texts = {"system": prompt, **texts} if prompt else texts
        processor.check_length(sum(map(len, texts.values())))
        messages = [
            {
                "role": role,
                "content": [{"type": "text", "text": text}] if pooling.chat_parts else text,
            }
            for role, text in texts.items()
        ]
        return processor.text.chat.verbatim(messages, options, processor.context)

    def _filled(self, template: str, query: str, document: str, instruction: str) -> list[int]:
        processor = self._processor
        tokenizer = processor.text.tokenizer
        processor.check_length(len(query) + len(document) + len(instruction))
        fields = {"{query}": query, "{document}": document, QWEN_INSTRUCTION: instruction}
        text = _FIELD.sub(lambda field: tokenizer.guard(fields[field[0]]), template)
        return tokenizer.encode_guarded(text, processor.context)

    def _label(self, label: int | str) -> int:
        ids = self._processor.encode(label, False) if isinstance(label, str) else [label]
        if len(ids) != 1 or not 0 <= ids[0] < self._model.vocabulary_size:
            raise ModelError(f"The reranker's answer {shown(label)} is not one of its tokens.")
        return ids[0]
