"""Everything about text that belongs to one model."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING

from headrace.checkpoint.modelfile import Modelfile
from headrace.errors import BudgetError, HeadraceError, ModelError, RequestError
from headrace.text.generation import GenerationConfig
from headrace.text.reply.options import ReplyOptions
from headrace.text.reply.plan import ReplyPlan
from headrace.text.templates.chat import ChatPrompt, ChatTemplate
from headrace.text.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from headrace.text.grammar.compiler import GrammarCompiler

logger = logging.getLogger(__name__)

# Files often name only one of a model's two ways to end.
_ENDINGS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>")


class TextKit:
    """A model's tokenizer, chat template, stop tokens and sampling defaults, built on first use."""

    def __init__(
        self,
        build: Callable[[], Tokenizer] | None,
        template: str | None = None,
        *,
        tool_template: str | None = None,
        named: Mapping[str, str | int] | None = None,
        declared_stops: frozenset[int] = frozenset(),
        generation: GenerationConfig | None = None,
        modelfile: Modelfile | None = None,
    ) -> None:
        """`named` gives the spelling or the id of `bos_token` and the like."""
        self.generation = generation or GenerationConfig()
        if unsupported := ", ".join(self.generation.unsupported):
            logger.warning("The model's files set %s, which is not supported here.", unsupported)
        self.grammar_bytes = 256 * 2**20  # for compiling and following them; a plan may lower it
        self._build, self._modelfile = build, modelfile
        self.template, self._tool_template = template or tool_template, tool_template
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
    def chat(self) -> ChatTemplate:
        if self.template is None:
            raise RequestError(
                "the model has no chat template; give one with --chat-template FILE or "
                "LLM(chat_template=), or send a raw prompt instead"
            )
        for_tools = None
        if self._tool_template:
            for_tools = ChatTemplate(
                self._tool_template, self.tokenizer, self._spellings, None, self._modelfile
            )
        return ChatTemplate(
            self.template, self.tokenizer, self._spellings, for_tools, self._modelfile
        )

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Builds the tokenizer, if there is a usable one."""
        stops = set(self._declared_stops)
        with suppress(ModelError):
            controls = self.tokenizer.controls
            endings = (*_ENDINGS, self._spellings.get("eos_token"))
            stops |= {controls[name] for name in endings if name in controls}
            for chat in self._chats:
                stops |= chat.stop_ids
                stops -= {controls[name] for name in chat.format.never_stops if name in controls}
        return frozenset(stops)

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from headrace.text.grammar.compiler import GrammarCompiler  # llguidance is slow to load

        if not self.grammar_bytes:
            raise BudgetError("The memory budget leaves no room to enforce a format; raise it.")
        markers = [marker for chat in self._chats for marker in chat.format.markers]
        controls = self.tokenizer.controls_in(markers)
        return GrammarCompiler(self.tokenizer, self.stop_ids, controls, lambda: self.grammar_bytes)

    def reply(self, prompt: ChatPrompt, options: ReplyOptions) -> ReplyPlan:
        """Slow where there is a grammar to compile."""
        return ReplyPlan(self, prompt, options)

    def prepare(self) -> None:
        """Build the large tables now, so that a memory plan made afterwards counts them."""
        self.tokenizer.prepare()
        if self.stop_ids:
            _ = self.grammars
        if any(chat.for_tools.has_unknown_calls for chat in self._chats):
            logger.warning(
                "The chat template writes tool calls in a form that is not supported. The model is "
                "asked for the Hermes form, and a call in its own form comes back as text."
            )

    @cached_property
    def _chats(self) -> set[ChatTemplate]:
        """Empty if the template is broken, since raw prompts still work."""
        with suppress(HeadraceError):
            return {self.chat, self.chat.for_tools}
        return set()

    @property
    def _spellings(self) -> dict[str, str]:
        return {
            name: token if isinstance(token, str) else self.tokenizer.decode([token], True)
            for name, token in self._named.items()
        }
