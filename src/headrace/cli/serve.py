"""`headrace serve`: the OpenAI and Anthropic APIs, and a page to chat and watch the engine."""

import os
import signal
import socket
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from headrace.checkpoint.textfiles import read_text
from headrace.cli.options import (
    ChatTemplateOption,
    ModelArgument,
    parse_sampling,
    tell,
    with_engine_options,
)
from headrace.errors import RequestError
from headrace.planner import EngineArgs
from headrace.planner.search import DEFAULT_CONTEXT
from headrace.platform.memory import machine_memory
from headrace.server.settings import AGENT_CONTEXT, Settings, request_ram_for
from headrace.sizes import MIB, parse_size

_KEY_VARIABLE = "HEADRACE_API_KEY"


@with_engine_options
def command(
    model: ModelArgument,
    engine_args: EngineArgs,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help=f"Require a key; repeat it for each person. Default: ${_KEY_VARIABLE}."),
    ] = None,
    api_key_file: Annotated[Path | None, typer.Option(help="Read keys, one a line.")] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Serve anyone, even beyond this machine.")
    ] = False,
    max_sequences: Annotated[
        int, typer.Option(help="Most requests generating at once; others queue.", min=1)
    ] = 4,
    request_ram: Annotated[
        str | None,
        typer.Option(help="The part of --ram that is set aside for requests.", metavar="SIZE"),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A name by which clients may reach the server.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web origin whose pages may call the server.")
    ] = None,
    chat_template: ChatTemplateOption = None,
    sampling: Annotated[
        list[str] | None,
        typer.Option(help="A default, such as temperature=0.6; repeatable.", metavar="NAME=VALUE"),
    ] = None,
    thinking: Annotated[
        bool | None, typer.Option(help="Whether the model reasons, unless a request says.")
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        typer.Option(help="At info, each request gets a line."),
    ] = "info",
) -> None:
    """Serve a model through the OpenAI and Anthropic APIs."""
    # Imported here so that `headrace --help` stays quick.
    from headrace.server.http.listening import bind, is_loopback
    from headrace.server.log import logging_to_stderr

    keys = _keys(api_key or [], api_key_file, no_api_key)
    if not (keys or no_api_key or is_loopback(host)):
        raise RequestError(
            f"With --host {host}, anyone who can reach this machine could use the model. "
            "Set --api-key, or add --no-api-key if that is what you want."
        )
    settings = Settings(
        api_keys=keys,
        allowed_hosts=frozenset(name.lower() for name in (host, *(allow_host or ()))),
        allowed_origins=frozenset(origin.rstrip("/") for origin in allow_origin or ()),
        request_ram=_request_ram(request_ram, engine_args),
        sampling=parse_sampling(sampling or []),
        thinking=thinking,
    )
    with logging_to_stderr(log_level), bind(host, port) as listener:
        engine_args = replace(engine_args, sequences=max_sequences)
        serve_model(model, engine_args, settings, listener, chat_template)


def serve_model(
    model: str,
    engine_args: EngineArgs,
    settings: Settings,
    listener: socket.socket,
    chat_template: Path | None,
) -> None:
    """Until SIGTERM or Ctrl-C."""
    from headrace.engine import load
    from headrace.planner.preflight import open_to_run
    from headrace.server.app import http_server
    from headrace.server.card import Weights
    from headrace.server.http.listening import url_of
    from headrace.server.service import Service
    from headrace.text import load_text

    engine_args = replace(engine_args, other_ram=settings.request_ram)
    checkpoint = open_to_run(model, engine_args)
    text = load_text(checkpoint, chat_template)
    text.prepare()
    with (
        load(checkpoint, engine_args, tell) as engine,
        closing(
            Service(engine, text, checkpoint.name, settings, Weights.of(checkpoint))
        ) as service,
    ):
        if engine.context < AGENT_CONTEXT:
            remedy = "Raise --context, and the budgets if needed."
            if engine.context == engine.model.trained_context:
                remedy = "The model was trained on no more."
            tell(
                f"Warning: the context is {engine.context:,} tokens, and coding agents need "
                f"{AGENT_CONTEXT:,} or more. {remedy}"
            )
        server = http_server(service)
        # uvicorn raises the signal again once it has drained, which must not be fatal.
        signal.signal(signal.SIGTERM, server.handle_exit)
        tell(f"Serving {checkpoint.name} at {url_of(listener)}")
        server.run([listener])


def _keys(given: list[str], file: Path | None, none_wanted: bool) -> frozenset[str]:
    """An empty one is most likely a variable that was never set, and must not open the door."""
    if none_wanted:
        if given or file:
            raise RequestError("--no-api-key contradicts the key that was given; drop one.")
        return frozenset()
    keys = [("--api-key", key) for key in given]
    if file:
        lines = map(str.strip, read_text(file.expanduser(), RequestError).splitlines())
        listed = [line for line in lines if line and not line.startswith("#")]
        keys += [(str(file), key) for key in listed or [""]]
    if not keys and _KEY_VARIABLE in os.environ:
        keys = [(_KEY_VARIABLE, os.environ[_KEY_VARIABLE])]
    for source, key in keys:
        if not key.strip():
            raise RequestError(f"{source} is empty. Give a key, or leave it out.")
    return frozenset(key.strip() for _, key in keys)


def _request_ram(given: str | None, engine_args: EngineArgs) -> int:
    if given is None:
        ram = engine_args.ram or machine_memory().available
        return request_ram_for(ram, engine_args.context or DEFAULT_CONTEXT)
    if (nbytes := parse_size(given)) < MIB:
        raise RequestError(f"--request-ram {given} holds no request. Give a size such as 64MiB.")
    return nbytes
