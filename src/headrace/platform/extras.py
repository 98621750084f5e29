"""Telling the user how to get an optional part."""

import importlib.util
import shlex
import sys


def install(extra: str) -> str:
    if importlib.util.find_spec("pip") is None:  # as in uv's environments
        return f"install Headrace again with the {extra} extra, as 'headrace[{extra}]'"
    python = shlex.quote(sys.executable)
    return f"install the {extra} extra: {python} -m pip install 'headrace[{extra}]'"
