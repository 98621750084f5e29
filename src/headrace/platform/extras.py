"""Telling the user how to get an optional part."""

import shlex
import sys


def install(extra: str) -> str:
    python = shlex.quote(sys.executable)
    return f"install the {extra} extra: {python} -m pip install 'headrace[{extra}]'"
