"""The library's front door."""

import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, Unpack

from headrace.arrays import Floats
from headrace.engine import load
from headrace.frontend.completion import Completion, Stream
from headrace.frontend.prompting import Options, open_stream, raw_prompt
from headrace.planner import EngineArgs
from headrace.planner.preflight import open_to_run
from headrace.sizes import parse_size
from headrace.text import ChatPrompt, load_text

Messages = Sequence[Mapping[str, Any]]


class LLM:
    """A loaded model. Any thread may use it, and up to `sequences` requests share each step.

    `model` is a GGUF file, a safetensors folder, a hub id, or `hub-id:QUANT`. `ram` and `vram`
    are bytes, or sizes such as "8GiB". What is left as None is chosen to suit the machine, and
    the choice is reported on standard error unless `quiet`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        ram: int | str | None = None,
        vram: int | str | None = None,
        threads: int | None = None,
        context: int | None = None,
        chunk: int | None = None,
        exact: bool = False,
        sequences: int = 1,
        kv_type: Literal["f16", "q8"] = "f16",
        cpu_share: float | None = None,
        speculate: Literal["off", "auto", "lookup", "mtp"] = "off",
        quiet: bool = False,
    ) -> None:
        engine_args = EngineArgs(
            device=device,
            ram=None if ram is None else parse_size(ram),
            vram=None if vram is None else parse_size(vram),
            threads=threads,
            context=context,
            chunk=chunk,
            exact=exact,
            sequences=sequences,
            kv_type=kv_type,
            cpu_share=cpu_share,
            speculate=speculate,
        )
        checkpoint = open_to_run(model if isinstance(model, str) else Path(model), engine_args)
        self._text = load_text(checkpoint)
        self._text.stop_ids  # noqa: B018 - builds the tokenizer, so that the plan counts it
        self._engine = load(
            checkpoint, engine_args, lambda line: None if quiet else print(line, file=sys.stderr)
        )
        self._close = weakref.finalize(self, self._engine.close)

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self._engine.context

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Completion:
        """Continue a text or some token ids, with no chat template."""
        return self.generate_stream(prompt, **options).result()

    def generate_stream(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Stream:
        return self._stream(raw_prompt(self._text, prompt), options)

    def chat(
        self, messages: Messages, *, thinking: bool | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Answer a conversation of `{"role": ..., "content": ...}` messages."""
        return self.chat_stream(messages, thinking=thinking, **options).result()

    def chat_stream(
        self, messages: Messages, *, thinking: bool | None = None, **options: Unpack[Options]
    ) -> Stream:
        return self._stream(self._text.chat.prompt(messages, thinking=thinking), options)

    def _stream(self, prompt: ChatPrompt, options: Options) -> Stream:
        return open_stream(self._engine, self._text, prompt, options, owner=self)

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """The model's output after each token, as float32 [tokens, vocabulary]."""
        return self._engine.logits(token_ids)

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` would read for this text."""
        return self._text.tokenizer.encode(text)

    def close(self) -> None:
        """Cancel running requests and free the model's memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
