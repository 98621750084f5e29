"""Reshaping the conversations that clients send into ones that strict templates accept."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from headrace.errors import RequestError
from headrace.text.formats.dialects import THINK_CLOSE, THINK_OPEN

Message = dict[str, Any]

_ROLES = {"developer": "system", "function": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


def normalize(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Give one system message at most, first, then a user's; all contents are strings.

    A late system message joins the message before it. Hoisting it would change the start of the
    prompt, and a user turn of its own would make Qwen's templates drop earlier reasoning: either
    would cost the prefix cache.
    """
    if not messages:
        raise RequestError("the conversation is empty; send at least one message")
    result: list[Message] = []
    for message in map(_tidy, messages):
        role, previous = message["role"], result[-1]["role"] if result else None
        if role == "system" and previous == "assistant":
            result.append(message | {"role": "user"})
        elif (role == "system" and previous) or role == previous == "user":
            result[-1]["content"] = paragraphs(result[-1]["content"], message["content"])
        else:
            result.append(message)
    if all(message["role"] != "user" for message in result):
        result.insert(result[0]["role"] == "system", {"role": "user", "content": ""})
    return result


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """A copy of a JSON value with `function` applied to every string, keys included."""
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {function(str(key)): map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(function, item) for item in value]
    return value


def _tidy(message: Mapping[str, Any]) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"a message has the role {role!r}; use one of {', '.join(_ROLES)}")
    tidy: Message = {"role": _ROLES[role], "content": _text(message.get("content"))}
    tidy |= {key: message[key] for key in ("name", "tool_call_id") if message.get(key)}
    if role == "assistant":
        reasoning = message.get("reasoning_content")
        if tidy["content"].lstrip().startswith(THINK_OPEN) and THINK_CLOSE in tidy["content"]:
            inline, _, answer = tidy["content"].partition(THINK_CLOSE)
            reasoning = reasoning or inline.lstrip().removeprefix(THINK_OPEN).strip()
            tidy["content"] = answer.lstrip("\n")
        if reasoning:
            tidy["reasoning_content"] = reasoning
        if message.get("tool_calls"):
            tidy["tool_calls"] = [_call(call) for call in message["tool_calls"]]
    return tidy


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise RequestError("a message's content must be text; images, audio and files are not read")


def _call(call: Mapping[str, Any]) -> Message:
    """Templates iterate over the arguments, which OpenAI's clients send as a JSON string."""
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # A call that was cut short must not block the rest of the conversation.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    named = {"name": function.get("name", ""), "arguments": arguments}
    return {"id": call.get("id", ""), "type": "function", "function": named}
