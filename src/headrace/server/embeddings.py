"""Embeddings as OpenAI and Ollama ask for them, and reranking as Cohere, Jina and llama.cpp do."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, StrictInt, StrictStr, model_validator

from headrace.arrays import Floats
from headrace.frontend.pooling import PoolingJob
from headrace.server.fields import Items, Shape, aliased
from headrace.server.http.bodies import Json
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.service import Service
from headrace.server.writer import new_id

MAX_INPUTS = 2048  # OpenAI's limit

Translation = tuple[PoolingJob, Callable[[Floats], Json]]  # and the answer, given its results


class _Body(Shape):
    # Parameters of other servers that would change the results.
    refused: ClassVar[tuple[str, ...]] = (
        *("truncate_prompt_tokens", "max_tokens_per_doc", "max_chunks_per_doc", "rank_fields"),
        *("messages", "embd_normalize", "raw_scores", "lora", "input_type", "task"),
    )

    @model_validator(mode="after")
    def _refuse_unimplemented(self) -> Self:
        for name in self.refused:
            if name in (self.model_extra or {}):
                raise unsupported(name, "this route cannot honour it, so leave it out")
        return self


class _Embeddings(_Body):
    input: StrictStr | Items[StrictInt] | Items[StrictStr] | Items[Items[StrictInt]]
    dimensions: StrictInt | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None
    add_special_tokens: Literal[True] = True
    normalize: bool | None = None


class _OllamaEmbed(_Body):
    input: StrictStr | Items[StrictStr] = ""
    dimensions: StrictInt | None = None
    truncate: bool = True


class _OllamaEmbeddings(_Body):
    prompt: str = ""


class _Document(Shape):
    text: str


class _Rerank(_Body):
    query: str
    documents: Items[Annotated[StrictStr | _Document, Field(union_mode="left_to_right")]]
    top_n: int | None = aliased("top_n", "top_k", ge=1)
    instruction: str | None = aliased("instruction", "instruct")
    return_documents: bool = False


def embeddings(service: Service, given: Json) -> Translation:
    body = _Embeddings.model_validate(given)
    several = isinstance(body.input, list) and not (body.input and isinstance(body.input[0], int))
    inputs: Any = body.input if several else [body.input]
    _require_count("input", len(inputs), least=1)
    job = service.pooler.embedding(
        inputs, prompt_name=body.prompt_name, dimensions=body.dimensions, normalise=body.normalize
    )
    packed = body.encoding_format == "base64"

    def answer(vectors: Floats) -> Json:
        data = (
            {"object": "embedding", "index": index, "embedding": _written(vector, packed)}
            for index, vector in enumerate(vectors)
        )
        return {"object": "list", "data": data, **_totals(service, job)}

    return job, answer


def ollama_embed(service: Service, given: Json) -> Translation:
    """No input at all is how Ollama's clients load a model."""
    body = _OllamaEmbed.model_validate(given)
    inputs = list(filter(None, [body.input])) if isinstance(body.input, str) else body.input
    _require_count("input", len(inputs))
    job = service.pooler.embedding(
        inputs, dimensions=body.dimensions or None, truncate=body.truncate, normalise=True
    )
    return job, lambda vectors: {
        "model": service.name,
        "embeddings": (vector.tolist() for vector in vectors),
        "prompt_eval_count": job.tokens,
    }


def ollama_embeddings(service: Service, given: Json) -> Translation:
    """Ollama's older route, for one text."""
    prompt = _OllamaEmbeddings.model_validate(given).prompt
    job = service.pooler.embedding([prompt] if prompt else [])
    return job, lambda vectors: {"embedding": vectors.ravel().tolist()}


def rerank(service: Service, given: Json) -> Translation:
    body = _Rerank.model_validate(given)
    _require_count("documents", len(body.documents))
    texts = [one if isinstance(one, str) else one.text for one in body.documents]
    job = service.pooler.reranking(body.query, texts, body.instruction)
    returned, top_n = texts if body.return_documents else [], body.top_n

    def answer(scores: Floats) -> Json:
        results = (
            {"index": index, "relevance_score": float(scores[index, 0])}
            | ({"document": {"text": returned[index]}} if returned else {})
            for index in np.argsort(-scores[:, 0], kind="stable")[:top_n].tolist()
        )
        listing = {"id": new_id("rerank-"), "object": "list", "results": results}
        return listing | _totals(service, job)

    return job, answer


def _require_count(name: str, count: int, least: int = 0) -> None:
    if not least <= count <= MAX_INPUTS:
        raise ApiError(400, f"{name} must have from 1 to {MAX_INPUTS} items", param=name)


def _totals(service: Service, job: PoolingJob) -> Json:
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), job.tokens)
    return {"model": service.name, "usage": usage}


def _written(vector: Floats, packed: bool) -> object:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()
