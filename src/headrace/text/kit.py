"""Everything about text that a model's files say, from either container."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import tokenizers

from headrace.checkpoint import Checkpoint
from headrace.checkpoint.textfiles import read_json_object, read_text
from headrace.errors import HeadraceError, ModelError, RequestError
from headrace.text.generation import GGUF, GenerationConfig, token_ids
from headrace.text.reply.options import ReplyOptions
from headrace.text.reply.plan import ReplyPlan
from headrace.text.templates.chat import ChatFormat, ChatPrompt
from headrace.text.tokenizer.base import Tokenizer
from headrace.text.tokenizer.gguf_vocabulary import tokenizer_from_gguf

if TYPE_CHECKING:
    from headrace.text.grammar.constraints import GrammarVocabulary

# Files often name only one of a model's two ways to end.
_ENDINGS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>")


class TextKit:
    """A model's tokenizer, chat format, stop tokens and sampling defaults, built on first use."""

    def __init__(
        self,
        build: Callable[[], Tokenizer] | None,
        template: str | None = None,
        *,
        named: Mapping[str, str | int] | None = None,
        declared_stops: frozenset[int] = frozenset(),
        generation: GenerationConfig | None = None,
    ) -> None:
        """`named` gives the spelling or the id of `bos_token` and `eos_token`."""
        self.generation = generation or GenerationConfig()
        self._build = build
        self.template = template
        self._named = named or {}
        self._declared_stops = declared_stops
        self._tokenizer: Tokenizer | None = None
        self._building = Lock()

    @property
    def has_tokenizer(self) -> bool:
        return self._build is not None

    @property
    def has_chat(self) -> bool:
        return self.has_tokenizer and self.template is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._build is None:
            raise ModelError("the model's files have no tokenizer; add one, or pass token ids")
        with self._building:
            if self._tokenizer is None:
                try:
                    self._tokenizer = self._build()
                except HeadraceError:
                    raise
                except Exception as error:  # the tokenizers library raises plain Exceptions
                    raise ModelError(
                        f"the model's tokenizer is damaged ({str(error)[:200]!r}); "
                        "download the model again"
                    ) from None
            return self._tokenizer

    @cached_property
    def chat(self) -> ChatFormat:
        if self.template is None:
            raise RequestError("the model has no chat template; send a raw prompt instead")
        return ChatFormat(self.template, self.tokenizer, self._spellings)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Builds the tokenizer, if there is a usable one."""
        with suppress(ModelError):
            controls = self.tokenizer.controls
            endings = (*_ENDINGS, self._spellings.get("eos_token"))
            return self._declared_stops | {controls[name] for name in endings if name in controls}
        return self._declared_stops

    @cached_property
    def grammars(self) -> "GrammarVocabulary":
        from headrace.text.grammar.constraints import (
            GrammarVocabulary,  # only the server needs llguidance
        )

        return GrammarVocabulary(self.tokenizer, self.stop_ids)

    def reply(self, prompt: ChatPrompt, options: ReplyOptions) -> ReplyPlan:
        """Slow where there is a grammar to compile."""
        return ReplyPlan(self, prompt, options)

    def prepare(self) -> None:
        """Build the large tables now, so that a memory plan made afterwards counts them."""
        self.tokenizer.prepare()
        if self.stop_ids:
            _ = self.grammars

    @property
    def _spellings(self) -> dict[str, str]:
        return {
            name: token if isinstance(token, str) else self.tokenizer.decode([token], True)
            for name, token in self._named.items()
        }


def load_text(checkpoint: Checkpoint, chat_template: str | Path | None = None) -> TextKit:
    """`chat_template` is a Jinja file to use in place of the model's own."""
    given = None if chat_template is None else read_text(Path(chat_template))
    if checkpoint.folder is None:
        return _from_gguf(checkpoint.metadata, given)
    return _from_folder(checkpoint.folder, given)


def _from_gguf(metadata: Mapping[str, Any], given: str | None) -> TextKit:
    ids = {
        name: token
        for name in ("bos", "eos", "eot", "eom")
        for token in token_ids(metadata, f"tokenizer.ggml.{name}_token_id", GGUF)
    }
    present = "tokenizer.ggml.tokens" in metadata
    return TextKit(
        (lambda: tokenizer_from_gguf(metadata)) if present else None,
        _template(given or metadata.get("tokenizer.chat_template")),
        named={f"{name}_token": token for name, token in ids.items()},
        declared_stops=frozenset(token for name, token in ids.items() if name != "bos"),
        generation=GenerationConfig.from_gguf(metadata),
    )


def _from_folder(folder: Path, given: str | None) -> TextKit:
    config, settings, generation, old_style = (
        _object(folder / f"{name}.json")
        for name in ("config", "tokenizer_config", "generation_config", "chat_template")
    )
    separate, vocabulary = folder / "chat_template.jinja", folder / "tokenizer.json"
    if separate.is_file():
        template = _template(read_text(separate))
    else:
        template = _template(settings.get("chat_template") or old_style.get("chat_template"))
    named = {name: settings.get(name) for name in ("bos_token", "eos_token")}
    named = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    config_path, generation_path = folder / "config.json", folder / "generation_config.json"
    stops = token_ids(generation, "eos_token_id", generation_path)
    for section in (config, config.get("text_config")):
        if isinstance(section, dict):
            stops += token_ids(section, "eos_token_id", config_path)
    return TextKit(
        (lambda: _from_json(vocabulary)) if vocabulary.is_file() else None,
        given or template,
        named={name: token for name, token in named.items() if isinstance(token, str)},
        declared_stops=frozenset(stops),
        generation=GenerationConfig.from_json(generation, generation_path),
    )


def _from_json(path: Path) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_str(read_text(path))
    backend.no_padding()
    framed = backend.encode("a")
    return Tokenizer(backend, framed.ids[0] if framed.special_tokens_mask[:1] == [1] else None)


def _object(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _template(value: Any) -> str | None:
    if isinstance(value, list):  # several, by name
        entries = (entry for entry in value if isinstance(entry, dict))
        value = next((e.get("template") for e in entries if e.get("name") == "default"), None)
    return value if isinstance(value, str) and value.strip() else None
