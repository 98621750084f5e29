"""Embeddings and reranking over HTTP, with the real clients."""

import json
from contextlib import contextmanager

import numpy as np
import ollama
import openai
import pytest
from support.pooled import END, embedding_folder, reranker_gguf
from support.serving import PATIENCE, serving, wait_for
from support.tiny_models import TinyModel

from headrace import LLM

TEXTS = ["one", "Ça va? ☃", "three " * 9]
CONTEXT = 128


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("embeddings"), "qwen3")


@contextmanager
def served(path, **settings):
    with (
        LLM(path, device="cpu", threads=1, context=CONTEXT, quiet=True) as llm,
        serving(llm._engine, llm._text, **settings) as server,
    ):
        server.llm = llm
        yield server


@pytest.fixture(scope="module")
def embedder(tiny):
    with served(embedding_folder(tiny)) as server:
        yield server


def near(values):
    return pytest.approx(np.asarray(values), abs=1e-3)


@pytest.mark.parametrize("more", [{}, {"encoding_format": "float"}, {"dimensions": 5}])
def test_openai_s_client_gets_the_library_s_vectors(embedder, more):
    answer = embedder.openai.embeddings.create(model="any", input=TEXTS, **more)
    expected = embedder.llm.embed(TEXTS, dimensions=more.get("dimensions"))
    assert [one.embedding for one in answer.data] == near(expected)
    assert [one.index for one in answer.data] == [0, 1, 2]
    assert answer.usage.prompt_tokens == sum(len(text.encode()) + 1 for text in TEXTS)


def test_token_ids_prompts_and_more_inputs_than_the_queue_holds(embedder):
    def create(given, **extra):
        answer = embedder.openai.embeddings.create(model="any", input=given, extra_body=extra)
        return [one.embedding for one in answer.data]

    ids, embed = [*b"one", END], embedder.llm.embed
    assert create(ids) == near(embed(["one"]))
    assert create([ids] * 300) == near(np.tile(embed("one"), (300, 1)))
    assert create("one", prompt_name="query") == near(embed(["one"], prompt_name="query"))


def test_ollama_s_client_embeds_and_truncates(embedder):
    embed = embedder.llm.embed
    with ollama.Client(embedder.url, timeout=PATIENCE, trust_env=False, verify=False) as client:
        assert client.show("any").capabilities == ["embedding"]
        assert client.embed("any", TEXTS, dimensions=9).embeddings == near(
            embed(TEXTS, dimensions=9)
        )
        assert client.embeddings("any", "one").embedding == near(embed("one"))
        assert client.embed("any").embeddings == []
        assert client.embed("any", "ab" * 5000).embeddings == near(embed([("ab" * 64)[:-1]]))
        with pytest.raises(ollama.ResponseError, match=str(CONTEXT)):
            client.embed("any", "ab" * 5000, truncate=False)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"input": []}, "input"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": ["a", 1]}, "input"),
        ({"input": [-1]}, "Token ids"),
        ({"input": "a" * CONTEXT}, str(CONTEXT)),
        ({"input": "a", "dimensions": 10**6}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
    ],
)
def test_a_bad_request_is_told_why(embedder, body, named):
    answer = embedder.post("/v1/embeddings", **body)
    assert answer.status_code == 400
    assert named in answer.json()["error"]["message"]


def test_an_embedding_model_neither_chats_nor_reranks(embedder):
    with pytest.raises(openai.BadRequestError, match="cannot generate"):
        embedder.openai.chat.completions.create(
            model="a", messages=[{"role": "user", "content": "b"}]
        )
    assert "not a reranker" in embedder.post("/v1/rerank", query="a", documents=["b"]).text


def test_a_client_that_leaves_ends_its_job(embedder):
    def admitted():
        return embedder.engine.status().totals.requests

    before, body = admitted(), json.dumps({"input": [f"{n:60}"[::-1] for n in range(2048)]})
    with embedder.connect("/v1/embeddings", body.encode()):
        wait_for(lambda: admitted() > before)
    wait_for(lambda: not embedder.service.allowance.requests.used)
    embedder.wait_until_idle()
    assert admitted() - before < 2048
    assert embedder.service.allowance.replies.used == 0


def test_vectors_count_against_the_memory_for_requests(tiny):
    with served(embedding_folder(tiny, "lean"), request_ram=2 << 20) as server:
        assert server.post("/v1/embeddings", input=["a"] * 8).status_code == 200
        answer = server.post("/v1/embeddings", input=[""] * 1500)
        assert (answer.status_code, "whole replies" in answer.text) == (413, True)


def test_reranking_sorts_and_cuts(tiny):
    with served(reranker_gguf(tiny, 300, 301)) as server:
        scores = server.llm.rerank("why", TEXTS)
        documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
        body = {"query": "why", "documents": documents, "top_n": 2, "return_documents": True}
        results = server.post("/v1/rerank", **body).json()["results"]
    best = np.argsort(scores)[:0:-1].tolist()
    assert [one["index"] for one in results] == best
    assert [one["relevance_score"] for one in results] == near([scores[i] for i in best])
    assert [one["document"]["text"] for one in results] == [TEXTS[i] for i in best]
