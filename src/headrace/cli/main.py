"""The `headrace` command's entry point. It imports next to nothing, so Ctrl-C works at once."""

import sys
from typing import NoReturn

EXIT_INTERRUPTED = 130


def main(arguments: list[str] | None = None) -> NoReturn:
    try:
        from headrace.cli.app import dispatch

        sys.exit(dispatch(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
