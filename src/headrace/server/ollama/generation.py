"""Ollama's /api/chat and /api/generate."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from time import perf_counter

from pydantic import Field

from headrace.frontend.events import Answer, Ended, Event, Scored, Usage
from headrace.frontend.job import NO_PARAMETERS, Chat, Job
from headrace.server.content import Images, newest_question, read_content
from headrace.server.fields import Items, Shape, ToolName
from headrace.server.http.bodies import Json
from headrace.server.http.errors import ApiError, unsupported
from headrace.server.llamacpp.fim import infilling
from headrace.server.logprobs import scored_entry
from headrace.server.ollama.options import OllamaFields
from headrace.server.service import Service
from headrace.server.writer import Writer, dropped, json_line, new_id
from headrace.text import Content, Reasoning, Tool, ToolCall

_NANOSECONDS = 10**9


class _Invocation(Shape):
    name: str
    arguments: Json | str = ""


class _Call(Shape):
    id: str = ""
    function: _Invocation


class _Message(Shape):
    role: str
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field(default_factory=list)
    tool_calls: Items[_Call] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


class _Function(Shape):
    name: ToolName
    description: str = ""
    parameters: Json = NO_PARAMETERS


class _Tool(Shape):
    function: _Function


class ChatBody(OllamaFields):
    messages: Items[_Message] = Field(default_factory=list)
    tools: Items[_Tool] = Field(default_factory=list)


class GenerateBody(OllamaFields):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Items[str] = Field(default_factory=list)


def translate_chat(body: ChatBody, service: Service) -> tuple[Job, "LineWriter"]:
    prompt: Chat | list[str] = []
    if body.messages:
        roles = [message.role.lower() for message in body.messages]
        newest = newest_question(roles)
        images = Images(body, service)
        messages = [
            _message(one, images, index == newest) for index, one in enumerate(body.messages)
        ]
        functions = [tool.function for tool in body.tools]
        tools = [Tool(one.name, one.description, one.parameters) for one in functions]
        continues = roles[-1] == "assistant" and not body.messages[-1].tool_calls
        prompt = body.conversation(messages, service, tools=tools, continues=continues)
    return body.answering(prompt, service), ChatWriter(body, service, only_loads=not prompt)


def translate_generate(body: GenerateBody, service: Service) -> tuple[Job, "LineWriter"]:
    if body.images and (problem := service.processor.images.problem):
        raise unsupported("images", f"send text. {problem}")
    prompt: Chat | list[str] = [body.prompt] if body.prompt or body.suffix else []
    if body.raw or body.suffix or not service.text.has_chat:
        for name in ("system", "think", "images"):
            if getattr(body, name):
                raise unsupported(name, "this prompt does not pass through a chat template")
    elif prompt or body.images:
        messages = [{"role": "system", "content": body.system}] if body.system else []
        content = read_content(_parts(body.images, body.prompt), Images(body, service), True)
        prompt = body.conversation([*messages, {"role": "user", "content": content}], service)
    job = body.answering(prompt, service)
    if body.suffix:
        job = infilling(job, service.processor, body.prompt, body.suffix)
    return job, LineWriter(body, service, only_loads=not prompt)


def unloaded(model: str) -> Json:
    """The answer of either route to an empty request with a `keep_alive` of 0."""
    text = {"response": "", "message": {"role": "assistant", "content": ""}}
    now = datetime.now(UTC).isoformat()
    return {"model": model, "created_at": now, **text, "done": True, "done_reason": "unload"}


def _parts(images: Sequence[str], text: str) -> list[Json | str]:
    """Images come first, as in Ollama."""
    sources = ({"type": "base64", "data": image} for image in images)
    return [*({"type": "image", "source": source} for source in sources), text]


def _message(message: _Message, images: Images, newest: bool) -> Json:
    return {
        "role": message.role.lower(),
        "content": read_content(_parts(message.images, message.content), images, newest),
        "reasoning_content": message.thinking,
        "name": message.tool_name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [
            {"id": call.id, "name": call.function.name, "arguments": call.function.arguments}
            for call in message.tool_calls
        ],
    }


class LineWriter(Writer):
    """A stream is one JSON object a line, and a whole reply is the last of them with all text."""

    stream_type = "application/x-ndjson"

    def __init__(self, body: OllamaFields, service: Service, only_loads: bool) -> None:
        self._model = body.model[:1000] or service.name
        self._bytes_of = service.token_bytes
        self._only_loads = only_loads
        self._started = perf_counter()
        self._end = Ended("stop")

    def text(self, content: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        return {"response": content, **({"thinking": thinking} if thinking else {})}

    def whole(self, answers: Sequence[Answer], usage: Usage) -> Json:
        (answer,) = answers
        scores = (scored_entry(score, self._bytes_of) for score in answer.scores)
        part = self._part(answer.content, answer.reasoning, answer.calls)
        return (
            part | ({"logprobs": scores} if answer.scores else {}) | self._done(answer.end, usage)
        )

    def begin(self, usage: Usage) -> str:
        return ""

    def write(self, choice: int, event: Event) -> str:
        match event:
            case Content():
                return json_line(self._part(content=event.text))
            case Reasoning():
                return json_line(self._part(thinking=event.text))
            case ToolCall():
                return json_line(self._part(calls=[event]))
            case Scored():
                return json_line(self._part() | {"logprobs": [scored_entry(event, self._bytes_of)]})
            case Ended():
                self._end = event
                return ""

    def end(self, usage: Usage) -> str:
        return json_line(self._part() | self._done(self._end, usage))

    def fail(self, error: ApiError) -> str:
        return json_line(error.for_ollama())

    def keep_alive(self) -> str:
        return json_line(self._part())  # clients parse every line, even an empty one

    def _part(self, content: str = "", thinking: str = "", calls: Sequence[ToolCall] = ()) -> Json:
        text, now = self.text(content, thinking, calls), datetime.now(UTC).isoformat()
        return {"model": self._model, "created_at": now, **text, "done": False}

    def _done(self, end: Ended, usage: Usage) -> Json:
        if self._only_loads:
            return {"done": True, "done_reason": "load"}
        return {
            "done": True,
            "done_reason": "length" if end.reason == "length" else "stop",
            "total_duration": round(_NANOSECONDS * (perf_counter() - self._started)),
            "load_duration": 0,
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            # Clients divide by these two.
            "prompt_eval_duration": max(1, round(_NANOSECONDS * usage.prefill_seconds)),
            "eval_duration": max(1, round(_NANOSECONDS * usage.decode_seconds)),
            "eval_count": usage.output_tokens,
            **dropped(usage),
        }


class ChatWriter(LineWriter):
    _calls = 0

    def text(self, content: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        message = {"thinking": thinking, "tool_calls": list(map(self._call, calls))}
        present = {name: value for name, value in message.items() if value}
        return {"message": {"role": "assistant", "content": content, **present}}

    def _call(self, call: ToolCall) -> Json:
        function = {
            "index": self._calls,
            "name": call.name,
            "arguments": json.loads(call.arguments),
        }
        self._calls += 1
        return {"id": new_id("call_"), "function": function}
