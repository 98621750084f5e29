"""The library's front door."""

import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self, Unpack

from headrace.arrays import Floats
from headrace.checkpoint import Checkpoint
from headrace.engine import Engine, load
from headrace.errors import ModelError, RequestError
from headrace.frontend.batch import complete_all
from headrace.frontend.history import Messages
from headrace.frontend.images import ImageReader
from headrace.frontend.job import Job
from headrace.frontend.options import ChatOptions, Options, chat_job, text_job
from headrace.frontend.pooling import Pooler, PoolingJob
from headrace.frontend.pooling_run import pool_all
from headrace.frontend.processor import Processor
from headrace.frontend.progress import ProgressLine
from headrace.frontend.stream import Completion, Stream
from headrace.planner import DoesNotFit, EngineArgs
from headrace.planner.engine_args import PROMPT_CACHE_SIZE, parse_vram
from headrace.planner.preflight import open_to_run
from headrace.sizes import MIB, parse_size
from headrace.text import load_text

_GRAMMAR_BYTES, _GRAMMAR_BYTES_PER_TOKEN = 16 * MIB, 400  # for grammars; llguidance's index


class LLM:
    """A loaded model. Any thread may use it, and up to `sequences` requests share each step.

    `model` is a GGUF file, a safetensors folder, a hub id, or `hub-id:QUANT`. `ram` and `vram`
    are bytes, or sizes such as "8GiB". What is left as None is chosen to suit the machine, and
    the choice is reported on standard error unless `quiet`. `chat_template` is a Jinja file to
    use in place of the model's own. `lora` is an adapter's folder, hub id or GGUF file.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        ram: int | str | None = None,
        vram: int | str | Sequence[int | str] | None = None,
        threads: int | None = None,
        context: int | None = None,
        chunk: int | None = None,
        exact: bool = False,
        sequences: int = 1,
        kv_type: Literal["f16", "q8"] = "f16",
        cpu_share: float | None = None,
        speculate: Literal["off", "auto", "lookup", "mtp"] = "auto",
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_size: int | str = PROMPT_CACHE_SIZE,
        chat_template: str | os.PathLike[str] | None = None,
        lora: str | os.PathLike[str] | None = None,
        image_tokens: int | None = None,
        quiet: bool = False,
    ) -> None:
        engine_args = EngineArgs(
            device=device,
            ram=None if ram is None else parse_size(ram),
            vram=parse_vram(vram),
            threads=threads,
            context=context,
            chunk=chunk,
            exact=exact,
            sequences=sequences,
            kv_type=kv_type,
            cpu_share=cpu_share,
            speculate=speculate,
            lora=os.path.abspath(lora) if isinstance(lora, os.PathLike) else lora,
            image_tokens=image_tokens,
            prompt_cache=None if prompt_cache is None else Path(prompt_cache),
            prompt_cache_size=parse_size(prompt_cache_size),
        )
        checkpoint = open_to_run(model if isinstance(model, str) else Path(model), engine_args)
        self._text = load_text(checkpoint, None if chat_template is None else Path(chat_template))
        self._text.stop_ids  # noqa: B018 - builds the tokenizer, so that the plan counts it
        self._quiet = quiet
        self._engine = self._load(checkpoint, engine_args)
        images = ImageReader.of(self._engine.model, self._engine.plan, self._text, opens_files=True)
        self._processor = Processor(self._text, self._engine.context, images=images)
        self._pooler = Pooler(self._engine.model, self._processor)
        self._close = weakref.finalize(self, self._engine.close)

    def _load(self, checkpoint: Checkpoint, engine_args: EngineArgs) -> Engine:
        """A budget that was given has no slack for the tables that later calls would build."""

        def report(line: str) -> None:
            if not self._quiet:
                print(line, file=sys.stderr)

        text = self._text
        if engine_args.ram and text.has_tokenizer:
            with suppress(ModelError, DoesNotFit):  # token ids, or free text, may still work
                text.grammar_bytes = 0
                text.tokenizer.prepare()
                room = _GRAMMAR_BYTES + _GRAMMAR_BYTES_PER_TOKEN * text.tokenizer.size
                engine = load(checkpoint, replace(engine_args, other_ram=room), report)
                text.grammar_bytes = _GRAMMAR_BYTES
                return engine
        return load(checkpoint, engine_args, report)

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self._engine.context

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Completion:
        """Continue a text or some token ids, with no chat template."""
        return self.generate_stream(prompt, **options).result()

    def generate_stream(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Stream:
        return self._stream(text_job(prompt, options))

    def generate_batch(
        self, prompts: Iterable[str | Sequence[int]], **options: Unpack[Options]
    ) -> list[Completion]:
        """Continue any number of prompts. The completions come in their order."""
        if isinstance(prompts, str):
            raise RequestError("Give a list of prompts, or use generate() for one.")
        return self._batch([text_job(prompt, options) for prompt in prompts])

    async def generate_async(
        self, prompt: str | Sequence[int], **options: Unpack[Options]
    ) -> Completion:
        return await self._complete(text_job(prompt, options))

    def chat(
        self, messages: Messages, *, thinking: bool | None = None, **options: Unpack[ChatOptions]
    ) -> Completion:
        """Answer a conversation of `{"role": ..., "content": ...}` messages."""
        return self.chat_stream(messages, thinking=thinking, **options).result()

    def chat_stream(
        self, messages: Messages, *, thinking: bool | None = None, **options: Unpack[ChatOptions]
    ) -> Stream:
        return self._stream(chat_job(messages, thinking, options))

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        thinking: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]:
        """Answer any number of conversations. The completions come in their order."""
        return self._batch([chat_job(messages, thinking, options) for messages in conversations])

    async def chat_async(
        self, messages: Messages, *, thinking: bool | None = None, **options: Unpack[ChatOptions]
    ) -> Completion:
        return await self._complete(chat_job(messages, thinking, options))

    def _stream(self, job: Job) -> Stream:
        return Stream(self._engine, self._processor.choices(job)[0], owner=self)

    def _batch(self, jobs: list[Job]) -> list[Completion]:
        with ProgressLine(self._quiet) as line:
            return complete_all(
                self._engine,
                self._processor,
                jobs,
                lambda done: line.show(f"{done:,} of {len(jobs):,} replies", done / len(jobs)),
            )

    async def _complete(self, job: Job) -> Completion:
        from asyncio import to_thread

        (choice,) = await to_thread(self._processor.choices, job)
        stream = Stream(self._engine, choice, owner=self)
        async for _ in stream:
            pass
        return stream.result()

    def embed(
        self,
        inputs: str | Iterable[str | Sequence[int]],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        """An embedding model's vector for a text, or float32 [inputs, dimensions] for a list of
        texts or of lists of token ids. `prompt_name` picks one of the model's own prompts."""
        listed = [inputs] if isinstance(inputs, str) else inputs
        job = self._pooler.embedding(listed, prompt_name=prompt_name, dimensions=dimensions)
        vectors = self._pool(job)
        return vectors.reshape(-1) if isinstance(inputs, str) else vectors

    def rerank(
        self, query: str, documents: Iterable[str], *, instruction: str | None = None
    ) -> list[float]:
        """A reranker's probability that each document is relevant, in the documents' order."""
        if isinstance(documents, str):
            raise RequestError("Give a list of documents.")
        scores = self._pool(self._pooler.reranking(query, documents, instruction))
        return list(map(float, scores[:, 0]))

    def _pool(self, job: PoolingJob) -> Floats:
        count = len(job.prompts)
        with ProgressLine(self._quiet) as line:
            return pool_all(
                self._engine,
                job,
                lambda done: line.show(f"{done:,} of {count:,} inputs", done / count),
            )

    def logits(self, token_ids: Sequence[int]) -> Floats:
        """The model's output after each token, as float32 [tokens, vocabulary]."""
        return self._engine.logits(token_ids)

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` would read for this text."""
        return self._text.tokenizer.encode(text)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, with control tokens spelt out."""
        return self._processor.decode(token_ids, self._engine.model.vocabulary_size)

    def close(self) -> None:
        """Cancel running requests and free the model's memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
