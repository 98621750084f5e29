"""The ways in which models write reasoning and tool calls. Each file here adds its `FORMATS`."""

import pkgutil
from functools import cache
from importlib import import_module

from headrace.text.parsers.chat_format import ChatFormat


@cache
def all_formats() -> dict[str, ChatFormat]:
    modules = (import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__))
    return {format.name: format for module in modules for format in module.FORMATS}
