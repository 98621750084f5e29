"""A scripted model with Qwen's tokens for code, and a token for each byte."""

from contextlib import contextmanager

import tokenizers

from headrace.text import TextKit, Tokenizer
from headrace.text.tokenizer.base import byte_alphabet
from support.chat_models import SPECIAL, TEMPLATES
from support.scripted import ScriptedEngine
from support.serving import serving

PREFIX, SUFFIX, MIDDLE = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
REPOSITORY, FILE = "<|repo_name|>", "<|file_sep|>"


@contextmanager
def coding_server():
    vocabulary = {character: byte for byte, character in enumerate(byte_alphabet())}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE])
    text = TextKit(lambda: Tokenizer(backend), TEMPLATES["bare"])
    with (
        ScriptedEngine(None, text.tokenizer.size, context=512) as engine,
        serving(engine, text) as server,
    ):
        yield server
