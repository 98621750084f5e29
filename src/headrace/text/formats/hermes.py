"""Hermes, Qwen2.5, Qwen3 and Granite 4, and any model whose template has no format of its own.

<tool_call>
{"name": "look", "arguments": {"at": "sky"}}
</tool_call>
"""

from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import JsonCalls
from headrace.text.parsers.tool_parser import Frame

HERMES = ChatFormat(
    "hermes",
    signature='<tool_call>{"name": "NAME"',
    tools=JsonCalls(frame=Frame(before="<tool_call>\n", after="\n</tool_call>", separator="\n")),
    hints=("<tool_call>", "arguments"),
)
FORMATS = [HERMES]


def written_result(text: str) -> str:
    """For a user's turn, where a template has no turn for tools."""
    return f"<tool_response>\n{text}\n</tool_response>"
