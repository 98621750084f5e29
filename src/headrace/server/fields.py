"""Request fields that several protocols share."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from headrace.server.http.errors import ApiError, unsupported
from headrace.server.job import Job
from headrace.server.settings import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOP_STRINGS
from headrace.text import OutputFormat

StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
StopList = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)]
ToolName = Annotated[str, Field(pattern=r"^[^<>\s]{1,256}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

IMAGE_NOTE = "[An image or a file was left out here: this model reads only text.]"
NO_PARAMETERS = {"type": "object", "properties": {}}

# Parameters of OpenAI, Anthropic, vLLM, SGLang and llama.cpp that would change the output and are
# not implemented, each with the values that change nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "tfs_z", "tfs", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(
        (
            *("mirostat", "mirostat_mode", "top_a", "xtc_probability", "dry_multiplier"),
            *("dynatemp_range", "min_tokens", "no_repeat_ngram_size", "use_beam_search"),
            *("include_stop_str_in_output", "background", "audio", "web_search_options"),
            *("bad_words", "allowed_token_ids", "logits_processors", "truncate_prompt_tokens"),
            *("suffix", "functions", "function_call", "chat_template", "documents", "lora"),
            *("prompt_logprobs", "mcp_servers", "container", "structural_tag", "num_predict"),
        ),
        (False, "", [], {}),
    ),
    "top_n_sigma": (0, -1),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "truncation": ("disabled",),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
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


class _StructuredOutputs(BaseModel):
    model_config = ConfigDict(extra="forbid")

    json_schema: dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = None


def _aliased(*names: str, **limits: Any) -> Any:
    return Field(None, validation_alias=AliasChoices(*names), **limits)


class Generation(Shape):
    """How to sample, with the extensions that other servers' clients send."""

    model: str = ""
    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = _aliased("repetition_penalty", "repeat_penalty", gt=0)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = _aliased(
        "max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict", ge=0
    )
    stop: StopString | StopList | None = _aliased("stop_sequences", "stop")
    stop_token_ids: list[int] = Field(default_factory=list)
    ignore_eos: bool = False
    cache_prompt: bool = True
    json_schema: dict[str, Any] | None = _aliased("json_schema", "guided_json")
    regex: str | None = _aliased("regex", "guided_regex")
    grammar: str | None = _aliased("grammar", "guided_grammar", "ebnf")
    guided_choice: list[str] | None = None
    structured_outputs: _StructuredOutputs | None = None

    @model_validator(mode="after")
    def _refuse_unimplemented(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _REFUSED and value not in _REFUSED[name]:
                raise unsupported(name)
        return self

    def job(self, prompt: Any, output: OutputFormat | None = None, **more: Any) -> Job:
        outputs = [*self._outputs(), *([output] if output else [])]
        if len(outputs) > 1:
            raise ApiError(400, "give only one of a response format, schema, regex and grammar")
        names = ("temperature", "top_p", "min_p", "seed", "logit_bias")
        penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        sampling = {name: getattr(self, name) for name in names + penalties}
        sampling["top_k"] = None if self.top_k is None else max(self.top_k, 0)
        return Job(
            prompt,
            {name: value for name, value in sampling.items() if value is not None},
            max_tokens=self.max_tokens,
            n=self.n,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or (),
            stop_ids=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            output=outputs[0] if outputs else None,
            use_cache=self.cache_prompt,
            **more,
        )

    def _outputs(self) -> list[OutputFormat]:
        nested = self.structured_outputs or _StructuredOutputs.model_validate({})
        asked = [
            *(OutputFormat("json_schema", s) for s in (self.json_schema, nested.json_schema)),
            *(OutputFormat("regex", source) for source in (self.regex, nested.regex)),
            *(OutputFormat("grammar", source or None) for source in (self.grammar, nested.grammar)),
            *(OutputFormat("choice", source) for source in (self.guided_choice, nested.choice)),
        ]
        return [output for output in asked if output.source is not None]


class Format(Shape):
    """OpenAI's `response_format` and `text.format`, and Anthropic's `output_config.format`."""

    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(None, alias="schema")
    json_schema: dict[str, Any] = Field(default_factory=dict)

    def output(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        schema = self.json_schema.get("schema") if self.definition is None else self.definition
        if schema is None and self.type == "json_object":
            schema = {"type": "object"}
        if not isinstance(schema, dict):
            raise ApiError(400, "a json_schema format needs a 'schema' object", param="schema")
        return OutputFormat("json_schema", schema)


class TextPart(Shape):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


def joined_text(content: str | list[TextPart], from_tool: bool = False) -> str:
    """Images are refused, except from a tool: an agent would resend those for ever."""
    if isinstance(content, str):
        return content
    texts = [part.refusal if part.text is None else part.text for part in content]
    if None in texts and not from_tool:
        kind = content[texts.index(None)].type
        raise unsupported(f"content of type {kind[:40]!r}", "this server reads only text")
    return "\n".join(IMAGE_NOTE if text is None else text for text in texts)


def thinking_for(effort: str | None) -> tuple[bool | None, str | None]:
    """Whether to think, and the effort in the words of Qwen's templates."""
    if effort is None or effort == "none":
        return (None if effort is None else False), None
    return True, {"minimal": "low", "high": "xhigh", "max": "xhigh"}.get(effort, effort)
