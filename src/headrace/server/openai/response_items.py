"""OpenAI's /v1/responses: writing the reply as output items and their events."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from headrace.frontend.events import Answer, Ended, Event, Usage
from headrace.server.http.errors import ApiError
from headrace.server.http.replies import quote
from headrace.server.openai.tools import SEARCH, Declared
from headrace.server.writer import Writer, dropped, named_event, new_id
from headrace.text import Content, Reasoning, ToolCall

Item = dict[str, Any]

# By item type: the stem of its delta and done events, and the field that holds its text.
_STREAMS = {
    "message": ("response.output_text", "text"),
    "reasoning": ("response.reasoning_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class ResponseWriter(Writer):
    def __init__(
        self,
        model: str,
        tools: Mapping[str, Declared],
        echoed: Item,
        keep: Callable[[str, list[Item], int], bool] | None,
    ) -> None:
        """`keep` takes the id, the output and the count of dropped messages, and may store them."""
        self._keep = keep
        self._tools = tools
        self._envelope: Item = echoed | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": keep is not None,
        }
        self._numbers = count()
        self._output: list[Item] = []
        self._item: Item | None = None  # being written
        self._pieces: list[str] = []
        self._delta_head = ""
        self._ended = Ended("stop")

    def whole(self, answers: Sequence[Answer], usage: Usage) -> Item:
        (answer,) = answers
        self._ended = answer.end
        for item, text in ((_reasoning(), answer.reasoning), (_message(), answer.content)):
            self._output += [_filled(item, text, "completed")] if text else []
        if self._output and answer.end.reason == "length":
            self._output[-1]["status"] = "incomplete"
        self._output += [
            _filled(self._call(c.name), c.arguments, "completed") for c in answer.calls
        ]
        return self._finished(usage)

    def begin(self, usage: Usage) -> str:
        created = self._event("response.created", response=self._response("in_progress"))
        return created + self._in_progress()

    def write(self, choice: int, event: Event) -> str:
        kind = self._item and self._item["type"]
        match event:
            case Content():
                return ("" if kind == "message" else self._open(_message())) + self._add(event.text)
            case Reasoning():
                opening = "" if kind == "reasoning" else self._open(_reasoning())
                return opening + self._add(event.text)
            case ToolCall():
                item = self._call(event.name)
                events = self._open(item)
                if item["type"] != "function_call":
                    self._pieces.append(event.arguments)  # unwrapped when the item closes
                else:
                    events += self._add(event.arguments)
                return events + self._close(complete=True)
            case Ended():
                self._ended = event
                return self._close(event.reason != "length")
        return ""

    def end(self, usage: Usage) -> str:
        response = self._finished(usage)
        return self._event(f"response.{response['status']}", response=response)

    def fail(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = self._response("failed", error={"code": code, "message": error.message})
        return self._event("response.failed", response=failed)

    def keep_alive(self) -> str:
        """Codex's idle timer does not see comments."""
        return super().keep_alive() + self._in_progress()

    def _in_progress(self) -> str:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def _event(self, kind: str, /, **fields: Any) -> str:
        return named_event(kind, sequence_number=next(self._numbers), **fields)

    def _response(self, status: str, **fields: Any) -> Item:
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return self._envelope | unset | {"status": status, "output": self._output, **fields}

    def _finished(self, usage: Usage) -> Item:
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            **dropped(usage),
        }
        if self._keep:
            name = self._envelope["id"]
            self._envelope["store"] = self._keep(name, self._output, usage.dropped_messages)
        if self._ended.reason == "length":
            why = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=counts, incomplete_details=why)
        return self._response("completed", usage=counts)

    def _call(self, name: str) -> Item:
        tool = self._tools.get(name, Declared(name))
        item: Item = {"call_id": new_id("call_"), "status": "in_progress"}
        if tool.type == SEARCH:
            search = {"type": f"{SEARCH}_call", "execution": "client", "arguments": {}}
            return {"id": new_id("tsc_"), **search, **item}
        item["name"] = tool.name
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        if tool.type == "custom":
            return {"type": "custom_tool_call", "id": new_id("ctc_"), "input": "", **item}
        return {"type": "function_call", "id": new_id("fc_"), "arguments": "", **item}

    def _place(self, item: Item) -> Item:
        place = {"item_id": item["id"], "output_index": len(self._output)}
        return place | ({"content_index": 0} if "content" in item else {})

    def _open(self, item: Item) -> str:
        events = self._close(complete=True)
        self._item, self._pieces = item, []
        place = self._place(item)
        events += self._event(
            "response.output_item.added", output_index=len(self._output), item=item
        )
        if "content" in item:
            events += self._event("response.content_part.added", **place, part=_part(item, ""))
        if item["type"] in _STREAMS:
            template = named_event(f"{_STREAMS[item['type']][0]}.delta", **place, **_logprobs(item))
            self._delta_head = template.removesuffix("}\n\n")
        return events

    def _add(self, text: str) -> str:
        self._pieces.append(text)
        return self._delta(text)

    def _delta(self, text: str) -> str:
        number = next(self._numbers)
        return f'{self._delta_head},"sequence_number":{number},"delta":{quote(text)}}}\n\n'

    def _close(self, complete: bool) -> str:
        item, self._item = self._item, None
        if item is None:
            return ""
        text, place = "".join(self._pieces), self._place(item)
        done = _filled(item, text, "completed" if complete else "incomplete")
        events = ""
        if item["type"] in _STREAMS:
            stem, field = _STREAMS[item["type"]]
            events = self._delta(done["input"]) if field == "input" else ""
            named = {"name": item["name"]} if "name" in item else {}
            final = {field: done.get(field, text), **named, **_logprobs(item)}
            events += self._event(f"{stem}.done", **place, **final)
        if "content" in item:
            events += self._event("response.content_part.done", **place, part=done["content"][0])
        self._output.append(done)
        return events + self._event(
            "response.output_item.done", output_index=place["output_index"], item=done
        )


def _message() -> Item:
    fields = {"role": "assistant", "status": "in_progress", "content": []}
    return {"type": "message", "id": new_id("msg_"), **fields}


def _reasoning() -> Item:
    fields = {"status": "in_progress", "summary": [], "content": []}
    return {"type": "reasoning", "id": new_id("rs_"), **fields}


def _part(item: Item, text: str) -> Item:
    if item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _logprobs(item: Item) -> Item:
    return {"logprobs": []} if item["type"] == "message" else {}


def _filled(item: Item, text: str, status: str) -> Item:
    if "content" in item:
        return item | {"status": status, "content": [_part(item, text)]}
    if item["type"] == "function_call":
        return item | {"status": status, "arguments": text}
    if item["type"] == "custom_tool_call":
        return item | {"status": status, "input": str(json.loads(text).get("input", ""))}
    return item | {"status": status, "arguments": json.loads(text)}
