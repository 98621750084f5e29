"""Request fields that several protocols share."""

import math
from dataclasses import fields
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)

from headrace.engine.requests import SamplingParams
from headrace.frontend.job import NO_LIMIT, Chat, Job
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.settings import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from headrace.text import OutputFormat

T = TypeVar("T")

# Every list of a request is one of these: an error for each item takes a thousand times the body.
Items = Annotated[list[T], Field(fail_fast=True)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
StopList = Annotated[Items[StopString], Field(max_length=MAX_STOP_STRINGS)]
ToolName = Annotated[str, Field(pattern=r"^[^<>\s]{1,256}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_MOST_BIAS = 100

# Parameters of OpenAI, Anthropic, vLLM, SGLang and llama.cpp that would change the output, each
# with the values that change nothing. A route refuses those for which it has no field.
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tfs_z", "tfs", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(
        (
            *("mirostat", "mirostat_mode", "top_a"),
            *("dynatemp_range", "no_repeat_ngram_size", "use_beam_search"),
            *("include_stop_str_in_output", "background", "audio", "web_search_options"),
            *("allowed_token_ids", "logits_processors", "truncate_prompt_tokens"),
            *("suffix", "functions", "function_call", "chat_template", "documents", "lora"),
            *("prompt_logprobs", "mcp_servers", "container", "structural_tag", "moderation"),
            *("n_probs", "post_sampling_probs", "n_indent", "generation_prompt"),
            *("grammar_lazy", "grammar_triggers", "prompt_embeds", "return_token_ids", "lora_path"),
            *("return_tokens_as_token_ids", "stop_regex", "no_stop_trim", "custom_logit_processor"),
            *("guided_whitespace_pattern", "reasoning_budget_message"),
            *("system", "instructions", "tools", "echo", "logprobs", "top_logprobs", "text"),
            *("output_config", "output_format", "previous_response_id", "conversation", "prompt"),
            *("continue_final_message", "chat_template_kwargs", "enable_thinking"),
            *("think", "format"),
        ),
        (False, "", [], {}),
    ),
    "t_max_predict_ms": (0, -1),
    **dict.fromkeys(
        (
            *("skip_special_tokens", "spaces_between_special_tokens", "include_reasoning"),
            *("separate_reasoning", "parse_tool_calls"),
        ),
        (True,),
    ),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "truncation": ("disabled",),
}

# Parameters that cannot change the output. Any other that is unknown is logged.
BOOKKEEPING = frozenset(
    {
        *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_control", "stream_options"),
        *_REFUSED,
    }
)


class Shape(BaseModel):
    """Part of a request. Unknown fields pass, and null means the default."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item for key, item in value.items() if item is not None}
        return value


def aliased(*names: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(*names), **limits)


class _StructuredOutputs(Shape):
    json_schema: dict[str, Any] | None = aliased("json")
    regex: str | None = None
    grammar: str | None = None
    choice: Items[str] | None = None

    @model_validator(mode="after")
    def _refuse_others(self) -> Self:
        for name in self.model_extra or ():
            raise unsupported(f"structured_outputs.{name[:80]}")
        return self


class Format(Shape):
    """OpenAI's `response_format` and `text.format`, and Anthropic's `output_config.format`."""

    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = aliased("schema")
    json_schema: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False

    def output(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        schema = self.json_schema.get("schema") if self.definition is None else self.definition
        if schema is None and self.type == "json_object":
            schema = {"type": "object"}
        if not isinstance(schema, dict):
            raise ApiError(400, "a json_schema format needs a 'schema' object", param="schema")
        strict = self.strict or self.json_schema.get("strict") is True
        return OutputFormat("json_schema", schema, strict)


class Generation(Shape):
    """How to sample, with the extensions that other servers' clients send."""

    model: str = ""
    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = aliased("repetition_penalty", "repeat_penalty", gt=0)
    repeat_last_n: int | None = Field(None, ge=-1, lt=2**31)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    top_n_sigma: float | None = None
    typical_p: float | None = aliased("typical_p", "typ_p", ge=0, le=1)
    xtc_probability: float | None = Field(None, ge=0, le=1)
    xtc_threshold: float | None = Field(None, ge=0, le=1)
    dry_multiplier: float | None = Field(None, ge=0)
    dry_base: float | None = Field(None, ge=1)
    dry_allowed_length: int | None = Field(None, ge=0, lt=2**31)
    dry_penalty_last_n: int | None = Field(None, ge=-1, lt=2**31)
    dry_sequence_breakers: Items[str] | None = None
    temperature_last: bool | None = None
    samplers: Annotated[str | Items[str], Field(max_length=32)] = ""
    adaptive_target: float = Field(-1, lt=0)  # which leaves llama.cpp's adaptive-p off
    min_tokens: int = aliased("min_tokens", "min_new_tokens", default=0, ge=0)
    bad_words: Items[str] = Field(default_factory=list)
    logit_bias: Any = None
    seed: int | None = None
    n: int = aliased("n", "n_cmpl", default=1, ge=1)
    # llama.cpp's -1 is "no limit", and Ollama's -2 "until the context is full".
    max_tokens: int | None = aliased(
        *("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens"),
        *("n_predict", "num_predict"),
        ge=-2,
    )
    stop: StopString | StopList | None = aliased("stop_sequences", "stop")
    stop_token_ids: Items[int] = Field(default_factory=list)
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: str = Field("", max_length=1024)
    response_format: Format | None = None
    json_schema: dict[str, Any] | None = aliased("json_schema", "guided_json")
    regex: str | None = aliased("regex", "guided_regex")
    grammar: str | None = aliased("grammar", "guided_grammar", "ebnf")
    guided_choice: Items[str] | None = None
    structured_outputs: _StructuredOutputs = Field(default_factory=_StructuredOutputs)

    _caller: str = ""  # stands for the request's API key; no body can set it

    @field_validator("logit_bias")
    @classmethod
    def _read_biases(cls, given: Any) -> dict[int, float]:
        """OpenAI's object, or llama.cpp's list of pairs, where false bans a token."""
        pairs = given.items() if isinstance(given, dict) else given
        biases = {}
        for pair in pairs if isinstance(given, dict | list) else [None]:
            match pair:
                case (int() | str() as token, False) if str(token).isdecimal():
                    biases[int(token)] = -math.inf
                case (int() | str() as token, int() | float() as bias) if (
                    str(token).isdecimal() and bias is not True and abs(bias) <= _MOST_BIAS
                ):
                    biases[int(token)] = bias
                case _:
                    raise ValueError(
                        f"give each token id a number from -{_MOST_BIAS} to {_MOST_BIAS}, or false"
                    )
        return biases

    @model_validator(mode="after")
    def _refuse_unimplemented(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _REFUSED and value not in _REFUSED[name]:
                raise unsupported(name, "this route cannot honour it, so leave it out")
        return self

    def job(self, prompt: Any, wanted: Format | None = None, **more: Any) -> Job:
        nested = self.structured_outputs
        asked = [
            *(one.output() for one in (wanted, self.response_format) if one),
            *(OutputFormat("json_schema", s) for s in (self.json_schema, nested.json_schema)),
            *(OutputFormat("regex", source) for source in (self.regex, nested.regex)),
            *(OutputFormat("grammar", source or None) for source in (self.grammar, nested.grammar)),
            *(OutputFormat("choice", source) for source in (self.guided_choice, nested.choice)),
        ]
        outputs = [output for output in asked if output and output.source is not None]
        if len(outputs) > 1:
            raise ApiError(400, "give only one of a response format, schema, regex and grammar")
        names = type(self).model_fields.keys() & {field.name for field in fields(SamplingParams)}
        return Job(
            prompt,
            {name: getattr(self, name) for name in names},
            max_tokens=None if self.max_tokens is None else max(self.max_tokens, NO_LIMIT),
            n=self.n,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            stop_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens,
            bad_words=self.bad_words,
            dry_sequence_breakers=self.dry_sequence_breakers,
            output=outputs[0] if outputs else None,
            use_cache=self.cache_prompt,
            cache_salt=self._caller + self.cache_salt,
            **more,
        )


class _Reasoning(Shape):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(None, ge=-1)


class _Thinking(Shape):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(None, ge=-1)


class ChatFields(Generation):
    """What every route that takes a conversation understands."""

    # Front ends have six ways to switch thinking, and three to limit it.
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning = _Reasoning(max_tokens=None)
    thinking: _Thinking | None = None
    enable_thinking: bool | None = None
    think: StrictBool | Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    thinking_budget: int | None = aliased("thinking_token_budget", "thinking_budget_tokens", ge=-1)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"

    def chat(self, messages: list[dict[str, Any]], **more: Any) -> Chat:
        """`more` are further fields of the `Chat`, or defaults for `thinking` and `effort`."""
        continues = more.pop("continues", self.continue_final_message)
        if not (self.add_generation_prompt or self.continue_final_message):
            raise unsupported("add_generation_prompt", "it may be false only to continue a message")
        effort = self.reasoning_effort or self.reasoning.effort
        effort = self.think if isinstance(self.think, str) else effort
        switches = (
            self.think,
            self.enable_thinking,
            self.reasoning.enabled,
            self.thinking and self.thinking.type != "disabled",
            effort and effort != "none",
            more.pop("thinking", None),
        )
        effort = effort or more.get("effort")
        more["effort"] = None if effort == "none" else effort
        budgets = (
            self.thinking_budget,
            self.reasoning.max_tokens,
            self.thinking and self.thinking.budget_tokens,
        )
        return Chat(
            messages,
            **more,
            thinking=next((one for one in switches if isinstance(one, bool)), None),
            thinking_budget=next(
                (one for one in budgets if isinstance(one, int) and one >= 0), None
            ),
            continues=continues,
            truncates=self.truncation == "auto",
            template_options=self.chat_template_kwargs,
        )
