"""`headrace serve`: the OpenAI and Anthropic APIs, and a page to chat and watch the engine."""

import ipaddress
import logging
import signal
from contextlib import closing
from dataclasses import replace
from typing import Annotated

import typer

from headrace.cli.options import ModelArgument, tell, with_engine_options
from headrace.errors import RequestError
from headrace.planner import EngineArgs
from headrace.server.settings import AGENT_CONTEXT, Settings


@with_engine_options
def command(
    model: ModelArgument,
    engine_args: EngineArgs,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, typer.Option(help="Require this key.", envvar="HEADRACE_API_KEY")
    ] = None,
    max_sequences: Annotated[
        int, typer.Option(help="Most requests generating at once; others queue.", min=1)
    ] = 4,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A name by which clients may reach the server.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web origin whose pages may call the server.")
    ] = None,
) -> None:
    """Serve a model through the OpenAI and Anthropic APIs."""
    # Imported here so that `headrace --help` stays quick.
    from headrace.engine import load
    from headrace.planner.preflight import open_to_run
    from headrace.server.http.listening import bind, http_server, url_of
    from headrace.server.service import Service
    from headrace.text import load_text

    if api_key is not None and not api_key.strip():
        raise RequestError("--api-key is empty. Give a key, or leave the option out.")
    settings = Settings(
        api_key=api_key and api_key.strip(),
        allowed_hosts=frozenset(name.lower() for name in (host, *(allow_host or ()))),
        allowed_origins=frozenset(origin.rstrip("/") for origin in allow_origin or ()),
    )
    logging.basicConfig(format="%(message)s")
    logging.getLogger("headrace.server").setLevel(logging.INFO)
    engine_args = replace(engine_args, sequences=max_sequences)
    with bind(host, port) as listener:
        checkpoint = open_to_run(model, engine_args)
        text = load_text(checkpoint)
        text.prepare()
        with (
            load(checkpoint, engine_args, tell) as engine,
            closing(Service(engine, text, checkpoint.name, settings)) as service,
        ):
            if engine.context < AGENT_CONTEXT:
                tell(
                    f"Warning: the context is {engine.context:,} tokens, and coding agents need "
                    f"{AGENT_CONTEXT:,} or more. Raise --context, and the budgets if needed."
                )
            if not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                tell("Warning: anyone who can reach this machine can use the model. Set --api-key.")
            server = http_server(service)
            # uvicorn raises the signal again once it has drained, which must not be fatal.
            signal.signal(signal.SIGTERM, server.handle_exit)
            tell(f"Serving {checkpoint.name} at {url_of(listener)}")
            server.run([listener])
