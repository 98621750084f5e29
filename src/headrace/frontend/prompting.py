"""Text prompts, conversations and keyword options, turned into streams."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict

from headrace.engine.engine import Engine
from headrace.engine.requests import Progress, Request, SamplingParams
from headrace.errors import RequestError
from headrace.frontend.completion import Stream
from headrace.text import ChatPrompt, ReplyOptions, TextKit


class Options(TypedDict, total=False):
    """What is left out, or None, comes from the model's files."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool


def sampling_for(text: TextKit, options: Options) -> SamplingParams:
    """Greedy, unless the model's files or the options ask for some kind of sampling."""
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise RequestError(
            f"{unknown[0]!r} is not an option; use {', '.join(Options.__annotations__)}."
        )
    names = {field.name for field in fields(SamplingParams)}
    given = {name: value for name, value in options.items() if name in names and value is not None}
    settings: dict[str, Any] = {**text.generation.sampling, **given}
    if settings.keys() & {"top_k", "top_p", "min_p"}:
        settings.setdefault("temperature", 1.0)
    return SamplingParams(**settings)


def raw_prompt(text: TextKit, prompt: str | Sequence[int]) -> ChatPrompt:
    if isinstance(prompt, str):
        return ChatPrompt(text.tokenizer.encode(prompt))
    if isinstance(prompt, bytes) or any(isinstance(item, Mapping | str) for item in prompt):
        raise RequestError("A prompt is one string or a list of token ids; messages go to chat().")
    return ChatPrompt(list(prompt))


def open_stream(
    engine: Engine,
    text: TextKit,
    prompt: ChatPrompt,
    options: Options,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    owner: object = None,
) -> Stream:
    stop = options.get("stop") or ()
    stop = [stop] if isinstance(stop, str) else stop
    if not (isinstance(stop, Sequence) and all(isinstance(string, str) for string in stop)):
        raise RequestError(f"stop must be a string or a list of strings, not {stop!r}.")
    request = Request(
        prompt.token_ids,
        sampling_for(text, options),
        max_tokens=options.get("max_tokens"),
        stop_ids=frozenset() if options.get("ignore_eos") else text.stop_ids,
        snapshots=prompt.snapshots,
    )
    parser = text.reply(prompt, ReplyOptions(stop=stop)).parser()
    return Stream(engine, request, parser, on_progress, owner)
