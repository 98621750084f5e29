import json

import gguf
import pytest
import tokenizers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_models import MARKUP, SPECIAL, small_tokenizer

from headrace.errors import ModelError
from headrace.text import IncrementalDecoder, Tokenizer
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
    assert_agrees(ours, original, [*SAMPLES, long_enough_to_be_cut, *SAMPLES])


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


def test_sentencepiece_from_gguf_agrees_with_sentencepiece(tmp_path):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLES[:3] + SAMPLES[-1:]),
        model_prefix=str(tmp_path / "pieces"),
        model_type="bpe",
        vocab_size=520,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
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
        }
    )
    for text in SAMPLES:
        assert ours.encode(text) == [1, *original.encode(text)]
        assert ours.decode(ours.encode(text)) == " " + text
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
