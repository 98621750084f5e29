import json
from types import SimpleNamespace

import pytest
from support import tiny_vocabulary
from support.tiny_vocabulary import CHAT_TEMPLATE, SPECIAL, token_texts

from headrace.checkpoint.modelfile import Modelfile
from headrace.errors import ModelError, RequestError
from headrace.text import GenerationConfig, Tool, load_text

HI = [{"role": "user", "content": "hi"}]


def from_gguf(chat_template_file=None, *, plain=(), **changes):
    """The tiny vocabulary, with `plain` markers typed as normal tokens. None removes a key."""
    tokens = token_texts(270)
    kinds = [
        1 if text in plain or index not in SPECIAL else 3 if "|" in text else 4
        for index, text in enumerate(tokens)
    ]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": kinds}
    keys |= {"merges": ["Ġ w"], "eos_token_id": 259}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= {"tokenizer.chat_template": CHAT_TEMPLATE + "<think>\n</think>"} | changes
    metadata = {key: value for key, value in metadata.items() if value is not None}
    return load_text(
        SimpleNamespace(adapter=None, folder=None, metadata=metadata, modelfile=Modelfile()),
        chat_template_file,
    )


def test_a_folder_gives_every_stop_token_and_its_sampling_defaults(tmp_path):
    files = {
        "config": {"text_config": {"eos_token_id": 7}},
        "generation_config": {"eos_token_id": [8, 9], "temperature": 0.6, "top_k": 20},
    }
    for name, value in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(value), encoding="utf-16")
    (tmp_path / "tokenizer.json").write_text("{}")
    text = load_text(SimpleNamespace(adapter=None, folder=tmp_path))
    assert (text.stop_ids, text.generation.sampling) == (
        {7, 8, 9},
        {"temperature": 0.6, "top_k": 20},
    )
    with pytest.raises(ModelError, match="tokenizer is damaged"):
        text.tokenizer.encode("a")


@pytest.mark.parametrize(
    "stated",
    [
        {"temperature": "0.7"},
        {"temperature": float("nan")},
        {"top_p": 7},
        {"eos_token_id": ["259"]},
        {"do_sample": "false"},
    ],
    ids=str,
)
def test_a_misstated_default_is_named_and_not_dropped(tmp_path, stated):
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    with pytest.raises(ModelError, match=rf"generation_config\.json, {next(iter(stated))} is"):
        load_text(SimpleNamespace(adapter=None, folder=tmp_path))


def test_gguf_gives_both_of_qwens_stop_tokens_though_it_names_one():
    keys = {"model": "gpt2", "pre": "qwen35", "merges": [], "eos_token_id": 2}
    keys |= {"tokens": ["a", "<|endoftext|>", "<|im_end|>"], "token_type": [1, 3, 3]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata["general.sampling.top_p"] = 0.949999988079071
    text = load_text(
        SimpleNamespace(adapter=None, folder=None, metadata=metadata, modelfile=Modelfile())
    )
    assert (text.stop_ids, text.generation.sampling) == ({1, 2}, {"top_p": 0.95})


def test_the_whole_generation_config_is_read_and_the_rest_is_named(tmp_path, caplog):
    stated = {"do_sample": True, "presence_penalty": 1.5, "suppress_tokens": [4], "num_beams": 1}
    stated |= {"max_new_tokens": 9, "min_new_tokens": 2, "bad_words_ids": [[5, 6]]}
    stated |= {"stop_strings": "END", "no_repeat_ngram_size": 3}
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    assert load_text(SimpleNamespace(adapter=None, folder=tmp_path)).generation == GenerationConfig(
        {"temperature": 1, "presence_penalty": 1.5},
        max_tokens=9,
        min_tokens=2,
        bad_words=((5, 6),),
        suppress_tokens={4},
        stop=("END",),
        unsupported=("no_repeat_ngram_size",),
    )
    assert "no_repeat_ngram_size" in caplog.text


def test_gguf_gives_its_penalty_window_suppressed_tokens_and_list_of_endings():
    stated = {"general.sampling.penalty_last_n": 64, "tokenizer.ggml.suppress_tokens": [3]}
    text = from_gguf(**stated | {"tokenizer.ggml.eos_token_ids": [265, 266]})
    assert text.generation == GenerationConfig({"repeat_last_n": 64}, suppress_tokens={3})
    assert text.stop_ids == {257, 259, 265, 266}


@pytest.mark.parametrize("plain", [("<|im_start|>", "<|im_end|>"), ("<think>", "</think>")])
def test_markers_typed_as_plain_text_are_control_tokens_all_the_same(plain, caplog):
    right, mistyped = from_gguf(), from_gguf(plain=plain)
    for messages in (HI, [{"role": "user", "content": "".join(plain)}]):
        assert mistyped.chat.prompt(messages).token_ids == right.chat.prompt(messages).token_ids
    assert mistyped.tokenizer.special == right.tokenizer.special
    assert [plain[0] in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("name", [None, "default"])
def test_a_file_that_names_no_pre_tokenizer_runs_with_one_warning(name, caplog):
    tokenizer = from_gguf(**{"tokenizer.ggml.pre": name}).tokenizer
    assert tokenizer.encode("a w") == [97, 256]
    assert ["no pre-tokenizer" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_missing_template_can_be_given_and_the_refusal_says_how(tmp_path, encoding):
    missing = {"tokenizer.chat_template": None}
    with pytest.raises(RequestError, match="--chat-template"):
        from_gguf(**missing).chat.prompt(HI)
    (tmp_path / "own.jinja").write_text(CHAT_TEMPLATE, encoding=encoding, newline="\r\n")
    expected = from_gguf(**{"tokenizer.chat_template": CHAT_TEMPLATE}).chat.prompt(HI)
    assert from_gguf(tmp_path / "own.jinja", **missing).chat.prompt(HI) == expected
    assert from_gguf(tmp_path / "own.jinja").chat.prompt(HI) == expected


def test_a_given_template_that_is_absent_or_empty_is_named(tmp_path):
    (tmp_path / "empty.jinja").write_text("\n")
    for name in ("absent.jinja", "empty.jinja"):
        with pytest.raises(RequestError, match=name):
            from_gguf(tmp_path / name)


TOOL_USE = "{{ tools | tojson }}<tool_call>{# arguments #}" + CHAT_TEMPLATE
NAMED = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "tool_use", "template": TOOL_USE}]
MARKER = {"320": {"content": "<|mark|>", "special": True, "normalized": False}}


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({}, {"special_tokens_map.json": {"bos_token": {"content": "<|endoftext|>"}}}),
        ({"pad_token": "<|endoftext|>", "extra_special_tokens": {"image_token": "<think>"}}, {}),
        ({"added_tokens_decoder": MARKER}, {}),
        ({}, {"added_tokens.json": {"<|mark|>": 320}}),
        ({"additional_special_tokens": ["<|mark|>"]}, {}),
        ({"chat_template": NAMED}, {}),
        (
            {"chat_template": NAMED[:1]},
            {
                "chat_template.jinja": CHAT_TEMPLATE,
                "additional_chat_templates/tool_use.jinja": TOOL_USE,
            },
        ),
    ],
)
def test_a_folder_gives_the_prompt_that_transformers_gives(tmp_path, settings, files):
    from transformers import AutoTokenizer

    start = "{{ bos_token }}{{ pad_token }}{{ image_token }}{{ documents }}<|mark|>"
    tiny_vocabulary.add_to_folder(
        tmp_path, {"vocab_size": 320, "chat_template": start + CHAT_TEMPLATE}
    )
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "additional_chat_templates").mkdir()
    for name, value in (files | {"tokenizer_config.json": config | settings}).items():
        (tmp_path / name).write_text(value if isinstance(value, str) else json.dumps(value))
    ours, theirs = (
        load_text(SimpleNamespace(adapter=None, folder=tmp_path)),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    for tools in ([], [Tool("look", "", {})])[: 1 + ("chat_template" in settings)]:
        declared = [tool.declaration for tool in tools] or None
        expected = theirs.apply_chat_template(HI, declared, add_generation_prompt=True)
        assert ours.chat.prompt(HI, tools).token_ids == expected["input_ids"]
