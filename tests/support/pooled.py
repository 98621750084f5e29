"""Tiny embedding models and rerankers, laid out as the published ones are."""

import json

import gguf

from support.tiny_vocabulary import SPECIAL

END = 257
PROMPTS = {"query": "Instruct: find it\nQuery:", "document": ""}
PAIR_TEMPLATE = "<|im_start|>Query: {query}\nDocument: {document}<|im_end|>"


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def embedding_folder(tiny, name="embedding", mode="lasttoken", more=("Normalize",)):
    """As Qwen3-Embedding: no head, no `model.` in the names, and a token that ends each input."""
    from tokenizers import Tokenizer, processors

    weights = {k.removeprefix("model."): v for k, v in tiny.weights.items() if "lm_head" not in k}
    folder = tiny.write_safetensors(name, weights)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {SPECIAL[END]}", special_tokens=[(SPECIAL[END], END)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", settings | {"pad_token": SPECIAL[END]})
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(["Transformer", "Pooling", *more])
    ]
    write_json(folder / "modules.json", modules)
    modes = {
        f"pooling_mode_{one}": one == mode for one in ("cls_token", "mean_tokens", "lasttoken")
    }
    width = {"word_embedding_dimension": tiny.config["hidden_size"]}
    write_json(folder / "1_Pooling/config.json", width | modes)
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    return folder


def embedding_gguf(tiny, pooling=gguf.PoolingType.LAST, causal=True):
    def edit(writer):
        writer.add_pooling_type(pooling)
        writer.add_causal_attention(causal)
        writer.add_add_eos_token(True)
        writer.kv_data[0]["tokenizer.ggml.eos_token_id"].value = END

    tensors = {name: one for name, one in tiny.gguf_tensors.items() if name != "output.weight"}
    return tiny.write_gguf(f"embedding-{pooling.name}.gguf", tensors, edit=edit)


def reranker_gguf(tiny, yes, no):
    def edit(writer):
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(["yes", "no"])
        writer.add_chat_template([{"name": "rerank", "template": PAIR_TEMPLATE}])

    tensors = tiny.gguf_tensors
    tensors["cls.output.weight"] = tensors.pop("output.weight", tensors["token_embd.weight"])[
        [yes, no]
    ]
    return tiny.write_gguf("reranker.gguf", tensors, edit=edit)
