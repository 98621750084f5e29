"""Granite 3, whose templates list tools but leave past calls out.

<|tool_call|>[{"name": "look", "arguments": {"at": "sky"}}]
"""

from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import JsonCalls
from headrace.text.parsers.tool_parser import Frame

_OPENER = "<|tool_call|>"

FORMATS = [
    ChatFormat(
        "granite",
        signature=_OPENER + '[{"name": "NAME"',
        tools=JsonCalls(
            frame=Frame(opening=f"{_OPENER}[", separator=", ", closing="]"),
            slips={"<tool_call>": _OPENER},
            leading={'[{"name":': _OPENER + '[{"name":'},
        ),
        hints=(_OPENER,),
    )
]
