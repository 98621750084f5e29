"""From text to tokens and back: tokenizers, chat templates, reply parsers and grammars."""

from headrace.text.generation import GenerationConfig
from headrace.text.kit import TextKit
from headrace.text.loading import load_text
from headrace.text.reply.options import OutputFormat, ReplyOptions
from headrace.text.reply.parser import ReplyParser
from headrace.text.reply.parts import Content, Part, Reasoning, ToolCall
from headrace.text.reply.plan import ReplyPlan
from headrace.text.templates.chat import ChatPrompt
from headrace.text.tokenizer.base import Tokenizer
from headrace.text.tokenizer.streaming import IncrementalDecoder
from headrace.text.tools import Tool, ToolChoice

__all__ = [
    "ChatPrompt",
    "Content",
    "GenerationConfig",
    "IncrementalDecoder",
    "OutputFormat",
    "Part",
    "Reasoning",
    "ReplyOptions",
    "ReplyParser",
    "ReplyPlan",
    "TextKit",
    "Tokenizer",
    "Tool",
    "ToolCall",
    "ToolChoice",
    "load_text",
]
