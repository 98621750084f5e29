"""Llama 3.1 to 3.3, which answer with one bare object, and Functionary's tags on Llama 3.1.

{"name": "look", "parameters": {"at": "sky"}}
<function=look>{"at": "sky"}</function>
"""

from headrace.text.parsers.chat_format import ChatFormat
from headrace.text.parsers.json_calls import JsonCalls, NamedJsonCalls
from headrace.text.parsers.tool_parser import Frame
from headrace.text.templates.conversation import one_call_a_turn

_STOPS = ("<|eot_id|>", "<|eom_id|>")

FORMATS = [
    ChatFormat(
        "llama3",
        signature='<|end_header_id|>{"name": "NAME", "parameters"',
        tools=JsonCalls(
            frame=Frame(separator=None),
            arguments_key="parameters",
            slips={"<|python_tag|>": ""},
            leading={'{"name":': '{"name":'},
        ),
        stops=_STOPS,
        adapt=one_call_a_turn,
    ),
    ChatFormat(
        "functionary",
        signature="<|end_header_id|><function=NAME>{",
        tools=NamedJsonCalls(
            frame=Frame(),
            before_name="<function=",
            after_name=">",
            after_arguments="</function>",
            slips={"<function=": "<function="},
        ),
        stops=_STOPS,
    ),
]
