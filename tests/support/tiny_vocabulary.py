"""A byte-level vocabulary with ChatML's special tokens, for both containers."""

import json

SPECIAL = {
    257: "<|endoftext|>", 258: "<|im_start|>", 259: "<|im_end|>", 260: "<think>", 261: "</think>",
    262: "<tool_call>", 263: "</tool_call>",
}  # fmt: skip
IMAGE_TOKENS = {264: "<|vision_start|>", 265: "<|image_pad|>", 266: "<|vision_end|>"}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def token_texts(size):
    """Ids below 256 are the bytes; each one after the special tokens decodes as " w<id>"."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    texts = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    return [*texts, "Ġw", *(SPECIAL.get(token, f"Ġw{token}") for token in range(257, size))]


def add_to_gguf(writer, config):
    size = config["vocab_size"]
    normal, control, user_defined = 1, 3, 4
    kinds = {token: control if "|" in text else user_defined for token, text in SPECIAL.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(token_texts(size))
    writer.add_token_types([kinds.get(token, normal) for token in range(size)])
    writer.add_token_merges(["Ġ w"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(config.get("chat_template", CHAT_TEMPLATE))


def add_to_folder(folder, config):
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    ids = {text: token for token, text in enumerate(token_texts(config["vocab_size"]))}
    tokenizer = Tokenizer(models.BPE(ids, [("Ġ", "w")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(text, special="|" in text) for text in SPECIAL.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL[259],
        "chat_template": config.get("chat_template", CHAT_TEMPLATE),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
