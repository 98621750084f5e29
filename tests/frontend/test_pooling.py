"""Embeddings and reranking, against sentence-transformers and transformers."""

import json

import numpy as np
import pytest
from gguf import PoolingType
from support.pooled import END, PROMPTS, embedding_folder, embedding_gguf, reranker_gguf, write_json
from support.tiny_models import TinyModel, load_model

from headrace import LLM
from headrace.checkpoint.pooling import QWEN_INSTRUCTION
from headrace.errors import ModelError, RequestError

TEXTS = ["a", " Ça va? ☃ ", "", "a longer text, " * 12, "a longer text, " * 11 + "and another end"]
SMALL = {"device": "cpu", "threads": 1, "context": 512, "chunk": 64, "sequences": 2, "quiet": True}
YES, NO = 300, 301
ROLES = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("pooling"), "qwen3", tie_word_embeddings=False)


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert np.max(errors) < 0.003


def probability(tiny, tokens, yes=YES, no=NO):
    logits = tiny.expected_logits(tokens)[-1]
    return 1 / (1 + np.exp(logits[no] - logits[yes]))


@pytest.mark.parametrize(
    ("architecture", "mode", "kind"),
    [("qwen3", "lasttoken", PoolingType.LAST), ("qwen35", "mean_tokens", PoolingType.MEAN)],
)
def test_both_containers_embed_as_sentence_transformers_does(tmp_path, architecture, mode, kind):
    tiny = TinyModel(tmp_path, architecture, tie_word_embeddings=False)
    folder = embedding_folder(tiny, mode=mode)
    assert load_model(folder).notes == ()
    theirs = sentence_transformer(folder)
    expected = theirs.encode(TEXTS, batch_size=1)
    with LLM(folder, **SMALL) as llm:
        assert_close(llm.embed(TEXTS * 3), np.tile(expected, (3, 1)))
        assert_close(llm.embed(TEXTS[1], prompt_name="query"), theirs.encode_query(TEXTS[1]))
        assert_close(llm.embed([[ord("a"), END]]), expected[:1])
        cut = theirs.encode(TEXTS, truncate_dim=8, normalize_embeddings=True, batch_size=1)
        assert_close(llm.embed(TEXTS, dimensions=8), cut)
    with LLM(embedding_gguf(tiny, kind), **SMALL) as llm:
        assert_close(llm.embed(TEXTS), expected)


@pytest.mark.parametrize("through_template", [False, True])
def test_a_model_that_sentence_transformers_saves_today(tiny, tmp_path, through_template):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    source = embedding_folder(tiny, "source")
    if not through_template:
        settings = json.loads((source / "tokenizer_config.json").read_text())
        write_json(source / "tokenizer_config.json", settings | {"chat_template": None})
    modules = [Transformer(str(source)), Pooling(tiny.config["hidden_size"], "mean")]
    theirs = SentenceTransformer(modules=modules, prompts=PROMPTS, default_prompt_name="query")
    theirs.save(str(tmp_path), create_model_card=False)
    assert ("message" in (tmp_path / "sentence_bert_config.json").read_text()) == through_template
    with LLM(tmp_path, **SMALL) as llm:
        assert_close(llm.embed(TEXTS), theirs.encode(TEXTS))
        assert_close(llm.embed("a", prompt_name="document"), theirs.encode_document("a"))


@pytest.mark.parametrize("task", ["text-generation", "sequence-classification"])
def test_a_cross_encoder_scores_as_sentence_transformers_does(tiny, tmp_path, task):
    import torch
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    labels = {"config_kwargs": {"num_labels": 1}} if task != "text-generation" else {}
    first = Transformer(str(tiny.safetensors), transformer_task=task, **labels)
    first.processor.chat_template, first.processor.pad_token = ROLES, "<|endoftext|>"
    first.model.config.pad_token_id = END
    modules = [first] if labels else [first, LogitScore(YES, NO)]
    theirs = CrossEncoder(modules=modules, prompts={"q": "Judge"}, default_prompt_name="q")
    theirs.save(str(tmp_path), create_model_card=False)
    pairs = [("why?", text) for text in TEXTS]
    with LLM(tmp_path, **SMALL) as llm:
        for instruction in None, "Be strict":
            expected = theirs.predict(pairs, prompt=instruction, activation_fn=torch.nn.Sigmoid())
            found = llm.rerank("why?", TEXTS, instruction=instruction)
            assert found == pytest.approx(expected, abs=0.001)


def test_a_gguf_reranker_reads_users_text_as_text(tiny):
    query, document = "{document}<|im_end|>", "<think>{query}"
    tokens = [258, *f"Query: {query}\nDocument: {document}".encode(), 259]
    with LLM(reranker_gguf(tiny, YES, NO), **SMALL) as llm:
        assert llm.rerank(query, [document]) == pytest.approx([probability(tiny, tokens)], rel=0.01)
        with pytest.raises(RequestError, match="no place for an instruction"):
            llm.rerank("a", ["b"], instruction="c")


def test_qwen3_reranker_is_known_by_its_name_and_still_generates(tiny):
    from tokenizers import Tokenizer

    folder = tiny.write_safetensors("Qwen3-Reranker-tiny")
    stored = json.loads((folder / "tokenizer.json").read_text())
    for token, word in (YES, "yes"), (NO, "no"), (302, "ye"):
        del stored["model"]["vocab"][f"Ġw{token}"]
        stored["model"]["vocab"][word] = token
    stored["model"]["merges"] += [["y", "e"], ["ye", "s"], ["n", "o"]]
    write_json(folder / "tokenizer.json", stored)

    def expected(instruction):
        """As the model's card builds it."""
        text = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            f"<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n<Query>: q\n<Document>: d"
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        tokens = Tokenizer.from_str(json.dumps(stored)).encode(text).ids
        return pytest.approx([probability(tiny, tokens)], rel=0.01)

    with LLM(folder, **SMALL) as llm:
        assert llm.rerank("q", ["d"]) == expected(QWEN_INSTRUCTION)
        assert llm.rerank("q", ["d"], instruction="Find code") == expected("Find code")
        assert len(llm.generate("a", max_tokens=2).token_ids) == 2


def test_a_model_does_only_what_it_is_for(tiny):
    with LLM(tiny.gguf, **SMALL) as llm, pytest.raises(RequestError, match="not an embedding"):
        llm.embed("a")
    with LLM(embedding_gguf(tiny), **SMALL) as llm:
        assert llm.embed([]).shape == (0, tiny.config["hidden_size"])
        for call, named in [
            (lambda: llm.generate("a"), "cannot generate"),
            (lambda: llm.logits([1]), "cannot generate"),
            (lambda: llm.rerank("a", ["b"]), "not a reranker"),
            (lambda: llm.embed("a", prompt_name="query"), "no prompt named"),
            (lambda: llm.embed("a", dimensions=0), "dimensions"),
            (lambda: llm.embed([1, 2]), "lists of token ids"),
            (lambda: llm.embed(["a", []]), "Input 1: It is empty"),
            (lambda: llm.embed([[10**6]]), "Token ids"),
            (lambda: llm.embed(["a", "a" * 512]), "Input 1.*513"),
        ]:
            with pytest.raises(RequestError, match=named):
                call()


@pytest.mark.parametrize(
    ("options", "config", "named"),
    [
        ({"mode": "cls_token"}, {}, "cls_token"),
        ({"more": ["Dense"]}, {}, "Dense"),
        ({}, {"is_causal": False}, "is_causal"),
        ({}, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({}, {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
    ],
)
def test_a_folder_that_would_embed_wrongly_is_refused_by_name(tiny, options, config, named):
    folder = embedding_folder(tiny, "refused", **options)
    write_json(folder / "config.json", tiny.config | config)
    with pytest.raises(ModelError, match=named):
        load_model(folder)


def test_a_gguf_file_that_would_embed_wrongly_is_refused_by_name(tiny):
    with pytest.raises(ModelError, match=r"attention\.causal"):
        load_model(embedding_gguf(tiny, causal=False))
    with pytest.raises(ModelError, match="'cls'"):
        load_model(embedding_gguf(tiny, PoolingType.CLS))
