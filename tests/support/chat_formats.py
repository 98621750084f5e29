"""A small template for each chat format, as strict as the family's own, and a model to obey it."""

import json
import os.path
import re
from dataclasses import replace
from functools import cache

import numpy as np

from headrace.text import Content, Reasoning, TextKit, ToolCall
from headrace.text.formats import all_formats
from headrace.text.parsers.reader import Reader
from headrace.text.reply.stops import StopSet
from support.chat_models import TEMPLATES, tokenizer_with

_CONTROLS = re.compile(
    r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>\s]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>"
)
_LISTING = "{% if tools %}{{ tools | tojson }}{% endif %}"
_EACH_CALL = "{% for c in m.tool_calls %}{% set f = c.function %}"
_EACH_VALUE = "{% for k, v in f.arguments | items %}"
_RAW = "{{ v if v is string else v | tojson }}"
_JSON = "{{ f.arguments | tojson }}"
_END = "{% endfor %}"
_THOUGHT = "{{ m.reasoning_content }}</think>{{ m.content }}"


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def _template(user, assistant, result, prompt, start=_LISTING):
    """In each part, TEXT is the message's content."""
    source = (
        f"{start}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{assistant}"
        f"{{% elif m.role == 'tool' %}}{result}{{% else %}}{user}{{% endif %}}{_END}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )
    return source.replace("TEXT", "{{ m.content }}").replace("\n", "{{ '\\n' }}")


def _llama(calls):
    header = "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    turn = f"{header}TEXT<|eot_id|>"
    reply = "<|start_header_id|>assistant<|end_header_id|>\n\n"
    return _template(turn, f"{header}TEXT{calls}<|eot_id|>", turn, reply)


def _mistral(calls):
    checks = _refuse("not (m.content or m.tool_calls)") + _EACH_CALL
    checks += _refuse("c.id | length != 9") + _END
    return _template(
        _refuse("loop.previtem and loop.previtem.role == 'tool'") + "[INST]TEXT[/INST]",
        f"{checks}TEXT{calls}<|endoftext|>",
        _refuse("m.tool_call_id | length != 9") + "[TOOL_RESULTS]TEXT[/TOOL_RESULTS]",
        "",
        start="{# [THINK] #}" + _LISTING,
    )


def _deepseek(opening, call, closing, start=""):
    calls = f"{{% if m.tool_calls %}}{opening}{_EACH_CALL}{call}{_END}{closing}{{% endif %}}"
    return _template(
        "<｜User｜>TEXT",
        f"<｜Assistant｜><think>{_THOUGHT}{calls}<｜end▁of▁sentence｜>",
        "<｜tool▁output▁begin｜>TEXT<｜tool▁output▁end｜>",
        "<｜Assistant｜><think>{{ '</think>' if not thinking }}",
        start,
    )


def _dsml(block):
    call = (
        f'<｜DSML｜invoke name="{{{{ f.name }}}}">\n{_EACH_VALUE}'
        '<｜DSML｜parameter name="{{ k }}" '
        f'string="{{{{ (v is string) | tojson }}}}">{_RAW}</｜DSML｜parameter>\n{_END}'
        "</｜DSML｜invoke>\n"
    )
    return _deepseek(f"\n\n<｜DSML｜{block}>\n", call, f"</｜DSML｜{block}>", _LISTING)


_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_ONE_CALL = _refuse("m.tool_calls | length > 1")
_DEEPSEEK_FRAME = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")

FORMAT_TEMPLATES = {
    "hermes": TEMPLATES["json"],
    "qwen-xml": TEMPLATES["xml"],
    "granite": TEMPLATES["granite"],
    "llama3": _llama(
        f'{_ONE_CALL}{_EACH_CALL}{{"name": "{{{{ f.name }}}}", "parameters": {_JSON}}}{_END}'
    ),
    "functionary": _llama(f"{_EACH_CALL}<function={{{{ f.name }}}}>{_JSON}</function>{_END}"),
    "mistral": _mistral(f"{_EACH_CALL}[TOOL_CALLS]{{{{ f.name }}}}[ARGS]{_JSON}{_END}"),
    "mistral-list": _mistral(
        _EACH_CALL + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
        "{{ dict(f, id=c.id) | tojson }}{{ ']' if loop.last }}" + _END
    ),
    "glm": _template(
        "<|user|>TEXT",
        f"<|assistant|><think>{_THOUGHT}{_EACH_CALL}<tool_call>{{{{ f.name }}}}{_EACH_VALUE}"
        f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_RAW}</arg_value>{_END}</tool_call>{_END}",
        "<|observation|>TEXT",
        "<|assistant|><think>",
    ),
    "deepseek-v3": _deepseek(
        _DEEPSEEK_FRAME[0],
        "{{ '\\n' if not loop.first }}<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n"
        "```json\n{{ '' + f.arguments }}\n```<｜tool▁call▁end｜>",  # it takes only a string
        _DEEPSEEK_FRAME[1],
    ).replace("if not thinking", "if false"),
    "deepseek-v3.1": _deepseek(
        _DEEPSEEK_FRAME[0],
        f"<｜tool▁call▁begin｜>{{{{ f.name }}}}<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>",
        _DEEPSEEK_FRAME[1],
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "kimi-k2": _template(
        "<|im_user|>TEXT<|im_end|>",
        "<|im_assistant|>TEXT{% if m.tool_calls %}<|tool_calls_section_begin|>"
        f"{_EACH_CALL}<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}"
        f"<|tool_call_end|>{_END}<|tool_calls_section_end|>{{% endif %}}<|im_end|>",
        "<|im_system|>{{ m.tool_call_id }}\nTEXT<|im_end|>",
        "<|im_assistant|>",
    ),
    "harmony": _template(
        "<|start|>{{ m.role }}<|message|>TEXT<|end|>",
        f"{_ONE_CALL}{_refuse('m.tool_calls and m.content')}{{% if m.thinking %}}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        f"<|start|>assistant{_EACH_CALL} to=functions.{{{{ f.name }}}}<|channel|>commentary json"
        f"<|message|>{_JSON}<|call|>{{% else %}}<|channel|>final<|message|>TEXT"
        f"{{{{ '<|end|>' if add_generation_prompt else '<|return|>' }}}}{_END}",
        _refuse("not loop.previtem.tool_calls") + "<|start|>functions<|message|>TEXT<|end|>",
        "<|start|>assistant",
        start="{# <|constrain|> #}" + _LISTING,
    ),
    "gemma4": _template(
        "<|turn>{{ m.role }}\nTEXT<turn|>\n",
        "<|turn>model\n{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n"
        f"<channel|>{{% endif %}}{_EACH_CALL}<|tool_call>call:{{{{ f.name }}}}"
        "{{ show(f.arguments) }}<tool_call|>{% endfor %}TEXT"
        "{{ '<turn|>\\n' if not m.tool_calls }}",
        "<|tool_response>TEXT<tool_response|>",
        "<|turn>model\n{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}",
        start=_GEMMA_VALUE + _LISTING,
    ),
}


@cache
def kit_for(template):
    """Every marker that the template writes is a special token."""
    source = FORMAT_TEMPLATES.get(template, template)
    special = dict.fromkeys(["<|endoftext|>", "<|bos|>", *_CONTROLS.findall(source)])
    named = {"eos_token": "<|endoftext|>", "bos_token": "<|bos|>"}
    return TextKit(lambda: tokenizer_with(list(special)), source, named=named)


def summary(parts):
    return (
        "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "".join(part.text for part in parts if isinstance(part, Content)),
        [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, ToolCall)],
    )


def parsed(plan, tokens, cut_short=False):
    parser = plan.parser()
    parts = [part for token in tokens for part in parser.push(token)]
    return summary(parts + parser.finish(cut_short))


def allowed_tokens(constraint, size):
    mask = constraint.allowed() if constraint else None
    if mask is None:
        return np.arange(size)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def generated(kit, plan, script, seed=0, most=1500):
    """The tokens of a model that follows `script` where it may, and otherwise draws at random."""
    tokenizer, constraint, random = kit.tokenizer, plan.constraint(), np.random.default_rng(seed)
    wishes = iter(
        tokenizer.encode(script, add_special=False) if isinstance(script, str) else script
    )
    tokens = []
    while len(tokens) < most:
        allowed = np.setdiff1d(allowed_tokens(constraint, tokenizer.size), list(plan.banned))
        if (token := next(wishes, min(kit.stop_ids))) not in allowed:
            token = int(random.choice(allowed))
        if token in kit.stop_ids:
            break
        tokens.append(token)
        if constraint:
            constraint.advance(token)
    return tokens


def written(kit, tools, calls, reasoning=None, content=""):
    """A prompt, the reply as the template writes it, and whether the next prompt extends both."""
    asked = [{"role": "user", "content": "Well?"}]
    ids = [f"call_{index}" for index in range(len(calls))]
    reply = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    reply["tool_calls"] = [
        {"id": id_, "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id_, (name, arguments) in zip(ids, calls, strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": id_, "content": "Fine."} for id_ in ids]
    prompt = kit.chat.prompt(asked, tools, True)
    later = kit.chat.prompt([*asked, reply, *(results or asked)], tools, True)
    first, second = (kit.tokenizer.decode(one.token_ids, True) for one in (prompt, later))
    if not (extends := second.startswith(first)):  # the template drops its opening of reasoning
        shared = os.path.commonprefix([prompt.token_ids, later.token_ids])  # noqa: RUF071
        first, prompt = kit.tokenizer.decode(shared, True), replace(prompt, opens_thinking=False)
    tokens = kit.tokenizer.encode(second[len(first) :], add_special=False)
    ends = kit.stop_ids | kit.tokenizer.controls_in(
        () if reasoning else kit.chat.format.never_stops
    )
    end = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
    return prompt, tokens[:end], extends


def read_text(
    format, pieces, tools, *, cut_short=False, thinking=False, may_think=False, **options
):
    """The parts of a reply that arrives as `pieces` of text, with no tokenizer."""
    format = all_formats()[format]
    stop = StopSet(options.pop("stop", ()), {})
    reader = Reader(format.tools, tools or {}, stop=stop, **options)
    reader.thinking = thinking
    reading = format.reasoning.read(reader, may_think)
    for piece in pieces:
        reader.scanner.feed(piece)
        next(reading, None)
    reader.cut_short, reader.scanner.ended = cut_short, True
    next(reading, None)
    reader.close()
    return reader.parts
