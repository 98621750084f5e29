"""Putting any client's conversation into the shape that strict templates accept."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from headrace.errors import RequestError
from headrace.text.tools import Tool

Message = dict[str, Any]

_ROLES = {"developer": "system", "function": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


def normalize(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool], think_tags: tuple[str, str]
) -> list[Message]:
    """Give one system message at most, first, then a user's; all contents are strings.

    A late system message joins the message before it. Hoisting it would change the start of the
    prompt, and a user turn of its own would make Qwen's templates drop earlier reasoning: either
    would cost the prefix cache.
    """
    if not messages:
        raise RequestError("the conversation is empty; send at least one message")
    undeclared = {tool.name: tool for tool in tools if tool.deferred}
    result: list[Message] = []
    texts: list[list[str]] = []
    for message in (_tidy(message, undeclared, think_tags) for message in messages):
        role, previous = message["role"], result[-1]["role"] if result else None
        if role == "system" and previous == "assistant":
            message["role"] = "user"
        elif (role == "system" and previous) or role == previous == "user":
            texts[-1].append(message["content"])
            continue
        result.append(message)
        texts.append([message["content"]])
    for message, pieces in zip(result, texts, strict=True):
        message["content"] = paragraphs(*pieces)
    if all(message["role"] != "user" for message in result):
        result.insert(result[0]["role"] == "system", {"role": "user", "content": ""})
    return _results_in_order(result)


def alternating(conversation: list[Message]) -> list[Message]:
    """For templates that demand a user's turn first, and never two of a kind in a row."""
    result = [] if conversation[0]["role"] == "user" else [{"role": "user", "content": ""}]
    for role, group in groupby(conversation, lambda turn: "tool_calls" in turn or turn["role"]):
        turns = list(group)
        if role in ("user", "assistant"):
            turns = [turns[-1] | {"content": paragraphs(*(turn["content"] for turn in turns))}]
        result += turns
    return result


def answered(conversation: list[Message]) -> list[Message]:
    """For templates that drop or refuse a result without a call: it becomes a user's turn."""
    result = []
    for message, results in _exchanges(conversation):
        called = {call["id"] for call in message.get("tool_calls", ())}
        result += [message] if message else []
        result += [one for one in results if one.get("tool_call_id") in called]
        if others := [one["content"] for one in results if one.get("tool_call_id") not in called]:
            result.append({"role": "user", "content": paragraphs(*others)})
    return result


def one_call_a_turn(conversation: list[Message]) -> list[Message]:
    """For templates that take no more: each call is followed by its own result."""
    result = []
    for message, results in _exchanges(answered(conversation)):
        by_call: dict[str, list[Message]] = {}
        for one in results:
            by_call.setdefault(one["tool_call_id"], []).append(one)
        result += [] if "tool_calls" in message else [message]
        for index, call in enumerate(message.get("tool_calls", ())):
            turn = {"role": "assistant", "content": ""} if index else message
            result += [turn | {"tool_calls": [call]}, *by_call.pop(call["id"], [])]
    return result


def words_as_reasoning(message: Message) -> Message:
    """For templates that have no place for what is said before a call."""
    if not ("tool_calls" in message and message["content"]):
        return message
    thought = paragraphs(message.get("reasoning_content", ""), message["content"])
    return message | {"content": "", "reasoning_content": thought}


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


def _exchanges(conversation: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the results that follow it. Results at the very start follow {}."""
    message: Message = {}
    results: list[Message] = []
    for turn in conversation:
        if turn["role"] == "tool":
            results.append(turn)
            continue
        if message or results:
            yield message, results
        message, results = turn, []
    yield message, results


def _results_in_order(conversation: list[Message]) -> list[Message]:
    """Most templates show no ids, so a model can match a result to its call only by place.

    A result that names no call of that turn takes the first that has none. A call that is passed
    over gets an empty result, to keep the later ones in their places.
    """
    ordered: list[Message] = []
    for message, results in _exchanges(conversation):
        calls = message.get("tool_calls", [])
        places: dict[str, list[int]] = {}
        for place, call in reversed(list(enumerate(calls))):
            call["id"] = call["id"] or f"call_{len(ordered)}_{place}"
            places.setdefault(call["id"], []).append(place)
        placed, others = {}, []
        for result in results:
            if free := places.get(result.get("tool_call_id", "")):
                placed[free.pop()] = result
            else:
                others.append(result)
        vacant = [place for place in range(len(calls)) if place not in placed]
        placed |= dict(zip(vacant, others, strict=False))
        ordered += [message] if message else []
        for place, call in enumerate(calls[: max(placed, default=-1) + 1]):
            result = placed.get(place, {"role": "tool", "content": ""})
            ordered.append({"name": call["function"]["name"], **result, "tool_call_id": call["id"]})
        ordered += others[len(vacant) :]
    return ordered


def _tidy(
    message: Mapping[str, Any], undeclared: dict[str, Tool], think_tags: tuple[str, str]
) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"a message has the role {role!r}; use one of {', '.join(_ROLES)}")
    tidy: Message = {"role": _ROLES[role], "content": _text(message.get("content"), undeclared)}
    tidy |= {key: str(message[key]) for key in ("name", "tool_call_id") if message.get(key)}
    if role == "assistant":
        reasoning, (opener, closer) = message.get("reasoning_content"), think_tags
        if tidy["content"].lstrip().startswith(opener) and closer in tidy["content"]:
            inline, _, answer = tidy["content"].partition(closer)
            reasoning = reasoning or inline.lstrip().removeprefix(opener).strip()
            tidy["content"] = answer.lstrip("\n")
        if reasoning:
            tidy["reasoning_content"] = str(reasoning)
        if message.get("tool_calls"):
            tidy["tool_calls"] = [_call(call) for call in message["tool_calls"]]
    return tidy


def _text(content: Any, undeclared: dict[str, Tool]) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else [None]
    return "\n".join(_part_text(part, undeclared) for part in parts)


def _part_text(part: Any, undeclared: dict[str, Tool]) -> str:
    """A deferred tool is declared where it is first referred to, so that the prefix holds."""
    if isinstance(part, Mapping) and part.get("type") == "tool_reference":
        name = str(part.get("tool_name"))
        if tool := undeclared.pop(name, None):
            return f"This tool is now available: {json.dumps(tool.declaration, ensure_ascii=False)}"
        return f"This tool is available: {name}"
    if isinstance(part, Mapping) and isinstance(text := part.get("text"), str):
        return text
    raise RequestError("a message's content must be text or images; audio and files are not read")


def _call(call: Any) -> Message:
    """Templates iterate over the arguments, which OpenAI's clients send as a JSON string."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError(
            "a past tool call must be an object with a function's name and arguments"
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # A call that was cut short must not block the rest of the conversation.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    named = {"name": str(function.get("name") or ""), "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": named}
