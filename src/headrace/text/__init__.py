"""From text to tokens and back: tokenizers, chat templates, reply parsers and grammars."""

from headrace.text.kit import TextKit, load_text
from headrace.text.templates.chat import ChatFormat, ChatPrompt
from headrace.text.tokenizer.base import Tokenizer
from headrace.text.tokenizer.streaming import IncrementalDecoder, StopStrings

__all__ = [
    "ChatFormat",
    "ChatPrompt",
    "IncrementalDecoder",
    "StopStrings",
    "TextKit",
    "Tokenizer",
    "load_text",
]
