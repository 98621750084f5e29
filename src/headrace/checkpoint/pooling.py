"""What makes a decoder an embedding model or a reranker: sentence-transformers' files, or the keys
that llama.cpp's converter writes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from headrace.checkpoint.container import Checkpoint
from headrace.checkpoint.damage import damaged, shown
from headrace.checkpoint.safetensors_files import stays_inside
from headrace.checkpoint.textfiles import read_text
from headrace.errors import ModelError

T = TypeVar("T")

MODULES = "modules.json"
POOLING_FILES = re.compile(
    r"(modules|config_sentence_transformers|sentence_bert_config|\d+_\w+/config)\.json"
)
# From Qwen3-Reranker's model card, since its files do not hold it.
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {QWEN_INSTRUCTION}\n<Query>: {{query}}\n"
    "<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN_RERANKER = re.compile(r"qwen3[-_ ]reranker", re.IGNORECASE)
_GGUF_NONE, _GGUF_MEAN, _GGUF_CLS, _GGUF_LAST, _GGUF_RANK = range(5)
_OLD_MODES = {"pooling_mode_mean_tokens": "mean", "pooling_mode_lasttoken": "lasttoken"}


@dataclass(frozen=True)
class Pooling:
    """How an input becomes a prompt, and the model's output becomes a vector or a score."""

    task: Literal["embed", "rerank"]
    mean: bool = False  # of every token's output; otherwise the last token's
    normalises: bool = True
    dimensions: int | None = None
    # The tokens whose logits say "relevant" and "irrelevant". Without them, a reranker has a
    # classifier with such rows. Either way the second may be missing.
    labels: tuple[int | str, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pair_template: str | None = None  # has {query} and {document}
    chat_options: Mapping[str, Any] | None = None  # if inputs go through the chat template
    chat_parts: bool = False  # which wants a message's content as a list


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Settings(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _Transformer(msgspec.Struct):
    transformer_task: str = "feature-extraction"
    do_lower_case: bool = False
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}


class _LogitScore(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


def read_pooling(checkpoint: Checkpoint) -> Pooling | None:
    """None for a model that only generates."""
    adapter = checkpoint.adapter
    for folder in (adapter and adapter.path, checkpoint.folder):
        if folder and (folder / MODULES).exists():
            return _from_modules(folder, checkpoint)
    architecture = checkpoint.metadata.get("general.architecture")
    kind = checkpoint.metadata.get(f"{architecture}.pooling_type", _GGUF_NONE)
    if type(kind) is not int or kind not in (_GGUF_NONE, _GGUF_MEAN, _GGUF_LAST, _GGUF_RANK):
        name = "cls" if str(kind) == str(_GGUF_CLS) else kind
        raise _unsupported_mode(checkpoint.files[0], name)
    if kind == _GGUF_NONE:
        return _qwen_reranker(checkpoint)
    if kind != _GGUF_RANK:
        return Pooling("embed", mean=kind == _GGUF_MEAN)
    template = checkpoint.metadata.get("tokenizer.chat_template.rerank")
    if not (isinstance(template, str) and "{query}" in template and "{document}" in template):
        raise _no_pair_template(checkpoint.files[0])
    return Pooling("rerank", pair_template=template)


def _qwen_reranker(checkpoint: Checkpoint) -> Pooling | None:
    """As first published it is a language model like any other, and only its name tells."""
    names = [checkpoint.name, checkpoint.adapter and checkpoint.adapter.base]
    names += [checkpoint.metadata.get("general.name"), checkpoint.config.get("_name_or_path")]
    if not any(isinstance(name, str) and _QWEN_RERANKER.search(name) for name in names):
        return None
    labels = () if "score.weight" in checkpoint.tensors else ("yes", "no")
    return Pooling("rerank", labels=labels, pair_template=_QWEN_TEMPLATE)


def _from_modules(folder: Path, checkpoint: Checkpoint) -> Pooling:
    source, modules = folder / MODULES, _read(folder / MODULES, list[_Module])
    if not all(stays_inside(module.path) for module in modules):
        raise damaged(source, "it names a module outside its folder")
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", module.type) for module in modules]
    settings = _read_optional(folder / "config_sentence_transformers.json", _Settings)
    transformer = _read_optional(folder / "sentence_bert_config.json", _Transformer)
    prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
    message = transformer.modality_config.get("message")
    chat_options = transformer.processing_kwargs.get("chat_template", {})
    base = Pooling(
        "rerank",
        prompts=prompts,
        default_prompt=prompts.get(settings.default_prompt_name or "", ""),
        chat_options=None if message is None else {"add_generation_prompt": False} | chat_options,
        chat_parts=(message or {}).get("format") == "structured",
    )
    if transformer.do_lower_case:
        raise ModelError(f"{folder} sets do_lower_case, which is not supported.")
    if "AutoModel" in (checkpoint.config.get("auto_map") or ()):
        raise ModelError(
            f"{checkpoint.name} brings its own code (auto_map), which is never run and may attend "
            "in both directions. Use a causal model, such as Qwen3-Embedding."
        )
    match kinds:
        case ["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"]:
            mean = _pools_mean(folder / modules[1].path / "config.json", any(prompts.values()))
            normalises, dimensions = "Normalize" in kinds, settings.truncate_dim
            return replace(
                base, task="embed", mean=mean, normalises=normalises, dimensions=dimensions
            )
        case ["Transformer", "LogitScore"]:
            score = _read(folder / modules[1].path / "config.json", _LogitScore)
            tokens = score.true_token_id, score.false_token_id
            base = replace(base, labels=tuple(token for token in tokens if token is not None))
        case ["Transformer"] if transformer.transformer_task == "sequence-classification":
            pass
        case _:
            raise ModelError(
                f"{source} lists the modules {shown(kinds)}, which is not supported. After the "
                "Transformer there may be Pooling and Normalize, or LogitScore."
            )
    if message is not None:
        return base
    if qwen := _qwen_reranker(checkpoint):
        return replace(qwen, labels=base.labels)
    raise _no_pair_template(folder)


def _pools_mean(source: Path, has_prompts: bool) -> bool:
    config = _read(source, dict[str, Any])
    old = [_OLD_MODES.get(key, key) for key in config if "_mode_" in key and config[key]]
    mode = config.get("pooling_mode", old or "mean")
    mode = mode[0] if isinstance(mode, list) and len(mode) == 1 else mode
    if mode not in _OLD_MODES.values():
        raise _unsupported_mode(source, mode)
    if mode == "mean" and has_prompts and not config.get("include_prompt", True):
        raise ModelError(f"{source} sets include_prompt to false, which is not supported.")
    return bool(mode == "mean")


def _read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise damaged(path, shown(str(error))) from None


def _read_optional(path: Path, kind: type[T]) -> T:
    return _read(path, kind) if path.exists() else kind()


def _unsupported_mode(source: Path, mode: object) -> ModelError:
    return ModelError(
        f"{source} asks for the pooling {shown(mode)}, which is not supported. "
        "Use a model that pools the last token, or the mean."
    )


def _no_pair_template(source: Path) -> ModelError:
    return ModelError(
        f"{source} is a classifier with no template for a query and a document, which is not "
        "supported. Use a reranker that has one, such as Qwen3-Reranker."
    )
