"""Finding the subcommand, and turning errors into one line."""

import importlib
import io
import os
import sys
from typing import Annotated, NoReturn

import typer

from headrace.errors import HeadraceError

# Each is a module of this package that exports `command`.
COMMANDS = (
    "run",
    "serve",
    "plan",
    "pull",
    "list",
    "rm",
    "doctor",
    "bench",
    "profile",
    "perplexity",
    "compare",
    "gate",
    "verify",
    "simulate",
)

EXIT_USAGE = 2


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"headrace {version('headrace')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Run mixture-of-experts language models larger than your GPU or your RAM."""


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        app.command(name)(importlib.import_module(f"headrace.cli.{name}").command)
    return app


def _flush_output() -> None:
    """Fail here if output cannot be written, and not again when the interpreter exits."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _fail(reason: str, status: int = 1) -> NoReturn:
    print("headrace:", *reason.splitlines(), file=sys.stderr)
    sys.exit(status)


def dispatch(arguments: list[str]) -> int:
    """The exit status."""
    arguments = arguments or ["--help"]
    # Importing only the command that was asked for keeps start-up short.
    asked = (arguments[0],) if arguments[0] in COMMANDS else ()
    if sys.stderr is None:  # closed; `print` would use standard output in its place
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        try:
            status = build_app(asked or COMMANDS)(
                arguments, prog_name="headrace", standalone_mode=False
            )
        finally:
            _flush_output()
    except typer.Abort:
        raise KeyboardInterrupt from None
    except BrokenPipeError:  # the reader has all it wants, as `head` does
        return 1
    except typer.TyperException as error:
        reason = error.format_message()
        reason += "" if reason.endswith((".", "?", ".)", "?)")) else "."
        _fail(f"{reason} See `{' '.join(['headrace', *asked])} --help`.", EXIT_USAGE)
    except (HeadraceError, OSError, MemoryError) as error:
        if os.environ.get("HEADRACE_TRACEBACK"):
            raise
        _fail(_describe(error))
    return int(status or 0)


def _describe(error: Exception) -> str:
    match error:
        case OSError(strerror=str(reason), filename=name):
            return f"{reason}: {name}" if name else f"{reason}."
        case MemoryError():
            return "Out of memory. Close other programs, or give a smaller --ram."
        case _:
            return str(error)
