"""The keyword options of the library and the command line, as jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from typing import Any, TypedDict

from headrace.engine.requests import SamplingParams
from headrace.errors import RequestError
from headrace.frontend.history import Messages
from headrace.frontend.job import NO_PARAMETERS, Chat, Job
from headrace.text import OutputFormat, Tool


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
    repeat_last_n: int | None
    top_n_sigma: float | None
    typical_p: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    min_tokens: int | None
    bad_words: Sequence[str] | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    logprobs: int | None
    response_format: Mapping[str, Any] | type | None
    grammar: str | None


class ChatOptions(Options, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | None
    continue_final_message: bool
    truncate: bool


def text_job(prompt: str | Sequence[int], options: Options) -> Job:
    _refuse_unknown(options, Options)
    if not isinstance(prompt, str) and (
        isinstance(prompt, bytes) or any(isinstance(item, Mapping | str) for item in prompt)
    ):
        raise RequestError("A prompt is one string or a list of token ids; messages go to chat().")
    return _job([prompt], options)


def chat_job(messages: Messages, thinking: bool | None, options: ChatOptions) -> Job:
    _refuse_unknown(options, ChatOptions)
    if not (isinstance(messages, Sequence) and all(isinstance(one, Mapping) for one in messages)):
        raise RequestError('Give a list of messages, such as [{"role": "user", "content": "Hi"}].')
    choice: Any = options.get("tool_choice") or "auto"
    if not isinstance(choice, str):
        raise RequestError('tool_choice is "auto", "none", "required" or the name of a tool.')
    named = choice not in ("auto", "none", "required")
    chat = Chat(
        messages,
        [_tool(tool) for tool in options.get("tools") or ()],
        tool_choice="required" if named else choice,  # type: ignore[arg-type]
        callable_tools=frozenset({choice}) if named else None,
        parallel_calls=not named,
        thinking=thinking,
        continues=options.get("continue_final_message", False),
        truncates=options.get("truncate", False),
    )
    return _job(chat, options)


def _refuse_unknown(options: Mapping[str, Any], known: type) -> None:
    if unknown := sorted(options.keys() - known.__annotations__.keys()):
        names = ", ".join(known.__annotations__)
        raise RequestError(f"{unknown[0]!r} is not an option; use {names}.")


def _job(prompt: Chat | list[str | Sequence[int]], options: Options) -> Job:
    stop = options.get("stop") or ()
    stop = [stop] if isinstance(stop, str) else stop
    if not (isinstance(stop, Sequence) and all(isinstance(string, str) for string in stop)):
        raise RequestError(f"stop must be a string or a list of strings, not {stop!r}.")
    if not isinstance(limit := options.get("max_tokens"), Integral | None):
        raise RequestError(f"max_tokens must be a whole number, not {limit!r}.")
    if not isinstance(options.get("logit_bias"), Mapping | None):
        raise RequestError("logit_bias must map token ids to numbers.")
    sampling = {field.name for field in fields(SamplingParams)}
    return Job(
        prompt,
        {name: value for name, value in options.items() if name in sampling},
        max_tokens=options.get("max_tokens"),
        stop=stop,
        ignore_eos=options.get("ignore_eos", False),
        min_tokens=options.get("min_tokens") or 0,
        bad_words=options.get("bad_words") or (),
        dry_sequence_breakers=options.get("dry_sequence_breakers"),
        output=_output(options.get("response_format"), options.get("grammar")),
        logprobs=options.get("logprobs"),
    )


def _output(wanted: Any, grammar: str | None) -> OutputFormat | None:
    if wanted is None:
        return None if grammar is None else OutputFormat("grammar", grammar)
    if grammar is not None:
        raise RequestError("Give a JSON schema or a grammar, and not both.")
    if hasattr(wanted, "model_json_schema"):
        return OutputFormat("json_schema", wanted.model_json_schema())
    if not isinstance(wanted, Mapping):
        raise RequestError("response_format must be a JSON schema or a pydantic class.")
    match wanted:  # as OpenAI's clients wrap it; no schema has these types
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            wanted = wanted.get("schema", {"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": schema, **rest}}:
            return OutputFormat("json_schema", schema, rest.get("strict") is not False)
    return OutputFormat("json_schema", wanted)


def _tool(tool: Any) -> Tool:
    match tool.get("function", tool) if isinstance(tool, Mapping) else None:
        case {"name": str(name), **rest} if "input_schema" not in rest:
            description, parameters = rest.get("description"), rest.get("parameters")
            if isinstance(description, str | None) and isinstance(parameters, Mapping | None):
                strict = bool(rest.get("strict"))
                return Tool(name, description or "", parameters or NO_PARAMETERS, strict)
    raise RequestError(
        f'A tool has a "name", and a JSON schema as "parameters", unlike {tool!r:.80}.'
    )
