import json
import os
import unicodedata
from pathlib import Path

import gguf
import pytest
import tokenizers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_models import MARKUP, SPECIAL, small_tokenizer

from headrace.checkpoint.gguf_header import read_gguf_header
from headrace.errors import ModelError, PromptTooLongError
from headrace.text import IncrementalDecoder, Tokenizer
from headrace.text.tokenizer import pieces
from headrace.text.tokenizer.base import byte_alphabet
from headrace.text.tokenizer.gguf_vocabulary import tokenizer_from_gguf

SAMPLES = [
    "The weir's 3 sluices weren't OPEN; we'LL pay $12,345.67 by 2031-04-05.",
    "Größenwahn, naïve façade, ¿qué tal? Zażółć gęślą jaźń. Tiếng Việt có dấu.",
    "Вода течёт по каналу. Νερό κυλά. המים זורמים. الماء يجري في القناة ١٢٣.",
    "水渠里的水流向水车。水路の水が水車を回す。수로의 물이 흐른다.",
    "नहर का पानी बहता है। น้ำไหลในคลอง ខ្សែទឹក தண்ணீர் ஓடுகிறது",
    "cafe\u0301 re\u0301sume\u0301 👩‍👩‍👧 🇳🇴 ½ ² \ufdd0\ufdd1 \x00",
    "def f(x):\r\n\tif x  ==  10:\n        return [1,  22,\n 333]   \n\n\n    # done ",
]
# Each is cut into several pieces, and has no gap between English words to cut at.
LONG = [
    (unit * 40_000)[:40_000]
    for unit in (
        "12,345,6.7\n",
        "水車小屋の川",
        "👩‍👩‍👧🙂",
        "7",
        "a",
        " ",
        "\n",
        "=-",
        "\u00e9\u0301",
    )
]
seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def metadata_of(original, pre):
    """What llama.cpp's converter stores for a byte-level tokenizer."""
    added = original.get_added_tokens_decoder()
    size = original.get_vocab_size()
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [original.id_to_token(token) for token in range(size)],
        "tokenizer.ggml.token_type": [
            gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL
            for token in range(size)
        ],
        "tokenizer.ggml.merges": [
            " ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]
        ],
    }


def assert_agrees(ours, original, texts):
    for text in texts:
        expected = original.encode(text, add_special_tokens=False).ids
        assert ours.encode(text, add_special=False) == expected, text[:80]
        assert ours.decode(expected, True) == original.decode(expected, skip_special_tokens=False)


def downloaded(model):
    folder = snapshot_download(model, allow_patterns=["tokenizer.json"])
    return tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")


def test_smollm_from_gguf_agrees_with_its_original_with_partial_and_whole_tables():
    original = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours = tokenizer_from_gguf(metadata_of(original, "smollm"))
    long_enough_to_be_cut = "<|im_start|>" + " ".join(SAMPLES) * 200
    assert_agrees(ours, original, [*SAMPLES, long_enough_to_be_cut, *SAMPLES, *LONG])


def test_granite_from_gguf_agrees_with_its_original():
    original = downloaded("ibm-granite/granite-3.1-1b-a400m-instruct")
    ours = tokenizer_from_gguf(
        metadata_of(original, "refact") | {"general.architecture": "granitemoe"}
    )
    assert_agrees(ours, original, SAMPLES)


@pytest.mark.parametrize(
    ("name", "pre"), [("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35")]
)
def test_qwen_from_gguf_cuts_words_as_transformers_does(name, pre):
    import transformers

    # Merges learnt with no regard for words show up any difference in where words are cut.
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=byte_alphabet(), show_progress=False)
    learner.train_from_iterator(SAMPLES, trainer)
    merges = [tuple(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]
    original = getattr(transformers, name)(vocab=learner.get_vocab(), merges=merges)
    backend = original.backend_tokenizer
    assert_agrees(tokenizer_from_gguf(metadata_of(backend, pre)), backend, SAMPLES)
    with pytest.raises(AssertionError):
        assert_agrees(tokenizer_from_gguf(metadata_of(backend, "gpt-2")), backend, SAMPLES)


@pytest.mark.parametrize("prefix", [" ", ""], ids=["as Mixtral", "as Gemma 3"])
def test_sentencepiece_from_gguf_agrees_with_sentencepiece(tmp_path, prefix):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLES[:3] + SAMPLES[-1:]),
        model_prefix=str(tmp_path / "pieces"),
        model_type="bpe",
        vocab_size=520,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=bool(prefix),
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model"))
    ids = range(original.vocab_size())
    kinds = gguf.TokenType
    ours = tokenizer_from_gguf(
        {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": [original.id_to_piece(token) for token in ids],
            "tokenizer.ggml.scores": [original.get_score(token) for token in ids],
            "tokenizer.ggml.token_type": [
                kinds.CONTROL if token < 3 else kinds.BYTE if token < 259 else kinds.NORMAL
                for token in ids
            ],
            "tokenizer.ggml.bos_token_id": 1,
            "tokenizer.ggml.add_space_prefix": bool(prefix),
        }
    )
    for text in [*SAMPLES, *SAMPLES, *LONG]:
        assert ours.encode(text) == [1, *original.encode(text)]
        assert ours.decode(ours.encode(text)) == prefix + text
    assert ours.encode("<s>a").count(1) == 1


@pytest.mark.parametrize("change", [{"model": "bert"}, {"pre": "unheard-of"}])
def test_an_unknown_tokenizer_is_refused_by_name(change):
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a"], "merges": []} | change
    with pytest.raises(ModelError, match=next(iter(change.values()))):
        tokenizer_from_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@seeded
@given(st.lists(st.sampled_from([*SPECIAL, *MARKUP, *"<|>\ufdd0\ufdd1 é🙂"]) | st.text(max_size=3)))
def test_guarded_text_yields_no_control_token_and_loses_nothing(pieces):
    tokenizer, text = small_tokenizer(), "".join(pieces)
    ids = tokenizer.encode_guarded(tokenizer.guard(text) + ">")
    assert not set(ids) & set(tokenizer.controls.values())
    decoder = IncrementalDecoder(tokenizer)
    assert "".join(map(decoder.push, ids)) + decoder.flush() == text + ">"


def test_control_tokens_that_ask_for_normalised_text_can_be_guarded_too():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("<s>")}, []))
    backend.add_special_tokens([tokenizers.AddedToken("<s>", normalized=True)])
    tokenizer = Tokenizer(backend)
    assert tokenizer.encode_guarded("<s>" + tokenizer.guard("<s>")) == [3, 0, 1, 2]


def test_half_a_surrogate_pair_becomes_a_replacement_character():
    tokenizer = small_tokenizer()
    assert tokenizer.decode(tokenizer.encode("cut \ud83d")) == "cut \ufffd"


def learnt(pre):
    """A vocabulary with merges across every kind of boundary, cut into words as `pre` says."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=byte_alphabet(), show_progress=False)
    learner.train_from_iterator([*SAMPLES, *(text[:24] for text in LONG)], trainer)
    learner.add_special_tokens(SPECIAL)
    return tokenizer_from_gguf(metadata_of(learner, pre))


@pytest.mark.parametrize("pre", ["qwen35", "gpt-4o", "deepseek-v3", "default"])
def test_a_long_text_is_read_in_bounded_pieces_that_give_the_ids_of_the_whole(pre, monkeypatch):
    tokenizer, lengths = learnt(pre), []
    tokenizer.prepare()
    whole = tokenizer._encode
    monkeypatch.setattr(pieces, "PIECE", 2000)
    monkeypatch.setattr(tokenizer, "_encode", lambda text: lengths.append(len(text)) or whole(text))
    for text in [*LONG, "<|im_start|>".join(SAMPLES) * 40]:
        lengths.clear()
        assert tokenizer.encode_guarded(text[:9001]) == whole(text[:9001]), text[:20]
        assert max(lengths) < 2 * 2000


def test_tokenizing_stops_once_the_limit_is_passed():
    with pytest.raises(PromptTooLongError, match=r"over \d{5} tokens"):
        small_tokenizer().encode("水車小屋の川" * 170_000, limit=2048)
    with pytest.raises(PromptTooLongError, match="has 18 tokens"):
        small_tokenizer().encode("水車小屋の川", limit=17)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-4o", ["Hello", "World's", " ", "123", "4", "水の", "!/"]),
        ("tekken", ["Hello", "World", "'s", " ", "1", "2", "3", "4", "水の", "!/"]),
        ("kimi-k2", ["Hello", "World's", " ", "123", "4", "水", "の", "!/"]),
        ("flint", ["Hello", "World's", " ", "123", "4", "水の", "!/"]),
        ("glm4", ["HelloWorld", "'s", " ", "123", "4", "水の", "!/"]),
        ("deepseek-v3", ["HelloWorld", "'s", " ", "123", "4", "水の", "!/"]),
        ("default", ["HelloWorld", "'", "s", " ", "123", "4", "水の", "!/"]),
    ],
)
def test_each_family_cuts_words_by_its_own_rules(pre, words):
    text = "".join(words)
    cuts = learnt(pre)._backend.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cuts] == words


def test_gemma_4_merges_raw_text_and_keeps_html_as_text():
    tokens = ["<bos>", "<b>", "<turn|>", "▁", "a", "▁a", "\n", "\n\n", "<0xC3>", "<0xA9>"]
    keys = {"model": "gemma4", "tokens": tokens, "token_type": [3, 4, 4, *[1] * 5, 6, 6]}
    keys |= {"merges": ["▁ a", "\n \n"], "bos_token_id": 0}
    tokenizer = tokenizer_from_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert tokenizer.encode("a a\n\né<b>") == [0, 4, 5, 7, 8, 9, 1]
    assert tokenizer.decode([0, 4, 5, 7, 8, 9, 1]) == "a a\n\né<b>"
    assert set(tokenizer.controls) == {"<bos>", "<turn|>"}


PEER_MODELS = os.environ.get("LLAMA_CPP_MODELS")  # llama.cpp's `models` folder


@pytest.mark.skipif(not PEER_MODELS, reason="LLAMA_CPP_MODELS is not set")
@pytest.mark.parametrize(
    "name",
    [
        *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
        *("llama-spm", "mpt", "qwen2", "qwen35", "refact", "starcoder"),
    ],
)
def test_llama_cpps_vocabularies_give_its_tokens(name):
    path = Path(PEER_MODELS, f"ggml-vocab-{name}.gguf")
    tokenizer = tokenizer_from_gguf(read_gguf_header(path).metadata)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        # Qwen's own tokenizer composes accents first, and llama.cpp does not.
        if not name.startswith("qwen") or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text, add_special=False) == list(map(int, line.split())), text
