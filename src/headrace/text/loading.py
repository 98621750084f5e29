"""Reading everything about text from a model's files, in either container."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from headrace.checkpoint import Checkpoint
from headrace.checkpoint.modelfile import Modelfile
from headrace.checkpoint.textfiles import read_json_object, read_text
from headrace.errors import RequestError
from headrace.text.generation import GGUF, GenerationConfig, token_ids
from headrace.text.kit import TextKit
from headrace.text.tokenizer.base import Tokenizer
from headrace.text.tokenizer.gguf_vocabulary import tokenizer_from_gguf

logger = logging.getLogger(__name__)

# A template's variable, and GGUF's name for that token.
_GGUF_NAMES = {
    "bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding",
    "sep_token": "seperator", "mask_token": "mask",
}  # fmt: skip
_GGUF_STOPS = ("eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GO_ACTION = re.compile(r"\{\{[^{}]*\}\}")


def load_text(checkpoint: Checkpoint, chat_template: str | Path | None = None) -> TextKit:
    """`chat_template` is a Jinja file to use in place of the model's own."""
    given = {}
    if chat_template is not None:
        given = _usable({"default": read_text(Path(chat_template).expanduser(), RequestError)})
        if not given:
            raise RequestError(f"The chat template {chat_template} is empty; give a Jinja file.")
    elif (adapter := checkpoint.adapter) and not adapter.is_gguf:  # it was trained with its own
        given = _folder_templates(adapter.path, _object(adapter.path / "tokenizer_config.json"))
    if checkpoint.folder is None:
        return _from_gguf(checkpoint.metadata, given, checkpoint.modelfile)
    return _from_folder(checkpoint.folder, given)


def _from_gguf(
    metadata: Mapping[str, Any], given: Mapping[str, str], modelfile: Modelfile
) -> TextKit:
    def ids(key: str) -> list[int]:
        return token_ids(metadata, f"tokenizer.ggml.{key}", GGUF)

    key = "tokenizer.chat_template"
    own = {"default": metadata.get(key), "tool_use": metadata.get(f"{key}.tool_use")}
    templates = given or _usable(own)
    # Ollama stores "{{ .Prompt }}" for a model that has no template of that kind.
    if not given and _GO_ACTION.sub("", modelfile.template).strip():
        logger.warning(
            "Ollama's template is in Go's syntax, which is not read. %s",
            "The GGUF file's own is used; if yours differs, give it in Jinja with --chat-template."
            if templates
            else "To chat, give it in Jinja with --chat-template.",
        )

    def build() -> Tokenizer:
        tokenizer = tokenizer_from_gguf(metadata, "\n".join(templates.values()))
        if metadata.get("tokenizer.ggml.add_eos_token"):
            tokenizer.appended = next(iter(ids("eos_token_id")), None)
        return tokenizer

    return TextKit(
        build if "tokenizer.ggml.tokens" in metadata else None,
        templates.get("default"),
        tool_template=templates.get("tool_use"),
        named={
            name: token for name, key in _GGUF_NAMES.items() for token in ids(f"{key}_token_id")
        },
        declared_stops=frozenset(token for key in _GGUF_STOPS for token in ids(key)),
        generation=GenerationConfig.from_gguf(metadata).with_modelfile(modelfile.parameters),
        modelfile=modelfile,
    )


def _from_folder(folder: Path, given: Mapping[str, str]) -> TextKit:
    """Files take precedence as they do in transformers."""
    config_path, generation_path = folder / "config.json", folder / "generation_config.json"
    config, generation = _object(config_path), _object(generation_path)
    stops = token_ids(generation, "eos_token_id", generation_path)
    for section in (config, config.get("text_config")):
        if isinstance(section, dict):
            stops += token_ids(section, "eos_token_id", config_path)
    settings = _object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= _object(folder / "special_tokens_map.json")
    templates = given or _folder_templates(folder, settings)
    return TextKit(
        partial(_from_json, folder, settings) if (folder / "tokenizer.json").is_file() else None,
        templates.get("default"),
        tool_template=templates.get("tool_use"),
        named=_named_tokens(settings),
        declared_stops=frozenset(stops),
        generation=GenerationConfig.from_json(generation, generation_path),
    )


def _folder_templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if found := {name: read_text(path) for name, path in files.items() if path.is_file()}:
        return _usable(found)
    key = "chat_template"
    stated = settings.get(key) or _object(folder / f"{key}.json").get(key)
    if isinstance(stated, list):
        stated = {
            str(one.get("name")): one.get("template") for one in stated if isinstance(one, dict)
        }
    return _usable(stated if isinstance(stated, dict) else {"default": stated})


def _usable(templates: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: text for name, text in templates.items() if isinstance(text, str) and text.strip()
    }


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {name: text for name, value in named.items() if (text := _spelling(value))}


def _spelling(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _from_json(folder: Path, settings: Mapping[str, Any]) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    backend.no_padding()
    framed = backend.encode("a")
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        old_style = _object(folder / "added_tokens.json")
        listed = {index: {"content": text} for text, index in old_style.items()}
    specials = [*_named_tokens(settings).values()]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        specials += (
            filter(None, map(_spelling, settings[key]))
            if isinstance(settings.get(key), list)
            else ()
        )
    entries = [listed[index] for index in sorted(listed, key=int)]
    entries += [{"content": text, "special": True} for text in specials]
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    missing = {}
    for entry in entries:
        if (text := entry["content"]) not in known and text not in missing:
            flags = {"special": text in specials} | {
                k: entry[k] for k in _TOKEN_FLAGS if k in entry
            }
            missing[text] = tokenizers.AddedToken(text, **flags)
    backend.add_tokens(list(missing.values()))
    tokenizer = Tokenizer(backend, framed.ids[0] if framed.special_tokens_mask[:1] == [1] else None)
    tokenizer.appended = framed.ids[-1] if framed.special_tokens_mask[-1:] == [1] else None
    return tokenizer


def _object(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}
