"""A small tokenizer, and chat templates that are as strict as the real families' are."""

from functools import cache

import tokenizers

from headrace.text import TextKit, Tokenizer
from headrace.text.tokenizer.base import byte_alphabet

END = "<|im_end|>"
SPECIAL = ["<|endoftext|>", "<|im_start|>", END, "<|tool_call|>"]
MARKUP = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
]
WORDS = "the answer is a function with parameter name and arguments of type string system user EN"

# Like Qwen3.5's: one leading system message, reasoning dropped before the last question.
_QWEN = """
{%- set state = namespace(question=none) %}
{%- for turn in messages %}
  {%- if turn.role == 'user' %}{% set state.question = loop.index0 %}{% endif %}
  {%- if turn.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}
  {%- if turn.role not in ['system', 'user', 'assistant', 'tool'] %}
    {{- raise_exception('unknown role') }}
  {%- endif %}
{%- endfor %}
{%- if state.question is none %}{{ raise_exception('no question') }}{% endif %}
{%- if tools %}
  {{- '<|im_start|>system\\nCall these inside <tool_call>:\\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for turn in messages %}
  {{- '<|im_start|>' + ('user' if turn.role == 'tool' else turn.role) + '\\n' }}
  {%- if turn.role == 'assistant' and loop.index0 > state.question %}
    {{- '<think>\\n' + turn.reasoning_content | default('') + '\\n</think>\\n\\n' }}
  {%- endif %}
  {%- if turn.role == 'tool' %}
    {{- '<tool_response>\\n' + turn.content + '\\n</tool_response>' }}
  {%- else %}{{ turn.content | trim }}{% endif %}
  {%- for call in turn.tool_calls %}{{ '<tool_call>\\n' }}CALL{{ '\\n</tool_call>' }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' }}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% else %}OPENING{% endif %}
"""
_XML_CALL = """{{ '<function=' + call.function.name + '>\\n' }}
{%- for key, value in call.function.arguments | items %}
  {{- '<parameter=' + key + '>\\n' + (value if value is string else value | tojson) }}
  {{- '\\n</parameter>\\n' }}
{%- endfor %}</function>"""

_TURNS = """
{%- for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}
{%- endfor %}{{ '<|im_start|>assistant\\n' }}"""

TEMPLATES = {
    "xml": _QWEN.replace("CALL", _XML_CALL).replace("OPENING", "{{ '<think>\\n' }}"),
    "json": _QWEN.replace("CALL", "{{ call.function | tojson }}").replace("OPENING", ""),
    # Like Granite 3.1's: lists the tools, and leaves past calls out.
    "granite": "{% if tools %}Use <|tool_call|> for {{ tools | tojson }}{% endif %}" + _TURNS,
    "bare": _TURNS,
}


@cache
def small_tokenizer():
    return tokenizer_with(SPECIAL, MARKUP)


def tokenizer_with(special, markup=()):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=byte_alphabet(), show_progress=False)
    backend.train_from_iterator([WORDS, "\n\n", '{"', '":', '">'], trainer)
    backend.add_special_tokens(special)
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in markup])
    return Tokenizer(backend)


def small_kit(template="xml", **more):
    return TextKit(small_tokenizer, TEMPLATES.get(template, template), **more)


def xml_call(name, /, **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
