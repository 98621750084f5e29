"""A byte-level vocabulary: 256 bytes, one merge, ChatML, and the word " w<id>" for other ids."""

from typing import Any

import gguf

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END_OF_TURN = "<|im_end|>"
# Counted back from the vocabulary's size, these are Qwen's ids.
SPECIAL = {
    "<|endoftext|>": -276, "<|im_start|>": -275, END_OF_TURN: -274,
    "<tool_call>": -262, "</tool_call>": -261, "<think>": -252, "</think>": -251,
}  # fmt: skip


def token_texts(size: int) -> list[str]:
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    tokens = [chr(b if b in visible else next(spare)) for b in range(256)] + ["Ġw"]
    tokens += [f"Ġw{i}" for i in range(257, size)]
    for text, place in SPECIAL.items():
        tokens[place] = text
    return tokens


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    kinds = [gguf.TokenType.NORMAL] * size
    for text, place in SPECIAL.items():
        kinds[place] = gguf.TokenType.CONTROL if "|" in text else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(token_texts(size))
    writer.add_token_types(kinds)
    writer.add_token_merges(["Ġ w"])
    writer.add_eos_token_id(size + SPECIAL[END_OF_TURN])
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)


def tokenizer_files(size: int) -> dict[str, Any]:
    """Each word encodes to its own id, so that `gate` can record goldens from a reply's text."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    words = {
        "type": "Split",
        "pattern": {"Regex": r" w\d+"},
        "behavior": "Isolated",
        "invert": False,
    }
    vocabulary = {text: token for token, text in enumerate(token_texts(size))}
    tokenizer = {
        "added_tokens": [
            {"id": size + place, "content": text, "special": "|" in text, **flags}
            for text, place in SPECIAL.items()
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [words, byte_level | {"use_regex": False}],
        },
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": [["Ġ", "w"]],
            "ignore_merges": True,
        },
    }
    settings = {"eos_token": END_OF_TURN, "chat_template": CHAT_TEMPLATE}
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}
