"""The forms in which models write tool calls."""

import json
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
GRANITE_CALLS = "<|tool_call|>"


class Dialect(Enum):
    XML = "xml"  # Qwen3.5 on: <tool_call><function=NAME><parameter=KEY>...
    JSON = "json"  # Qwen3 and Hermes: <tool_call>{"name": ..., "arguments": ...}</tool_call>
    GRANITE = "granite"  # <|tool_call|>[{"name": ..., "arguments": ...}, ...]

    @property
    def opener(self) -> str:
        return GRANITE_CALLS if self is Dialect.GRANITE else CALL_OPEN


def write_calls(dialect: Dialect, calls: Sequence[Mapping[str, Any]]) -> str:
    """Past calls in a JSON dialect, for templates that would leave them out of the history."""
    objects = [
        json.dumps(
            {key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False
        )
        for call in calls
    ]
    if dialect is Dialect.GRANITE:
        return f"{GRANITE_CALLS}[{', '.join(objects)}]"
    return "\n".join(f"{CALL_OPEN}\n{text}\n{CALL_CLOSE}" for text in objects)


def describe_tools(tools: Sequence[Mapping[str, Any]]) -> str:
    """Instructions in the JSON dialect, for templates that have no place for tools."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can use these tools:\n<tools>\n{listing}\n</tools>\nTo use one, write:\n"
        f'{CALL_OPEN}\n{{"name": "the tool\'s name", "arguments": {{...}}}}\n{CALL_CLOSE}'
    )
