"""`headrace serve`: the HTTP APIs, and a page to chat and watch the engine."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import SplitResult, urlsplit

import typer

from headrace.checkpoint.textfiles import read_text
from headrace.cli.options import (
    ChatTemplateOption,
    RequestRamOption,
    parse_request_ram,
    parse_sampling,
    tell,
    with_engine_options,
)
from headrace.errors import RequestError
from headrace.planner import EngineArgs
from headrace.server.budget import with_request_ram
from headrace.server.settings import IDLE_SECONDS, SEQUENCES, Settings

_KEY_VARIABLE = "HEADRACE_API_KEY"


@with_engine_options
def command(
    engine_args: EngineArgs,
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help="As for `run`. Several load on demand."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file of models, with their names and options.")
    ] = None,
    idle_seconds: Annotated[
        float | None,
        typer.Option(help=f"Unload a model after this. Default: {IDLE_SECONDS} if several.", min=0),
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(help="Run so many copies of the model, on Ray Serve.", min=1)
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="Put the replicas on this cluster.", metavar="HOST:PORT")
    ] = None,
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
    ] = SEQUENCES,
    request_ram: RequestRamOption = None,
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
    """Serve models through the APIs of OpenAI, Anthropic, Ollama and llama.cpp."""
    # Imported here so that `headrace --help` stays quick.
    from headrace.cli.serve_config import read_config
    from headrace.server.http.listening import bind, is_loopback, url_of
    from headrace.server.launch import ModelArgs, serve_model
    from headrace.server.log import logging_to_stderr

    keys = _keys(api_key or [], api_key_file, no_api_key)
    if not (keys or no_api_key or is_loopback(host)):
        raise RequestError(
            f"With --host {host}, anyone who can reach this machine could use the model. "
            "Set --api-key, or add --no-api-key if that is what you want."
        )
    settings = Settings(
        api_keys=keys,
        allowed_hosts=frozenset({host.lower(), *map(_host_name, _listed(allow_host))}),
        allowed_origins=frozenset(map(_origin, _listed(allow_origin))),
        sampling=parse_sampling(sampling or []),
        thinking=thinking,
    )
    settings = with_request_ram(settings, parse_request_ram(request_ram), engine_args)
    engine_args = replace(engine_args, sequences=max_sequences)
    defaults = ModelArgs("", engine_args, settings, chat_template, idle_seconds=idle_seconds)
    served = [replace(defaults, model=model) for model in models or ()]
    served += read_config(config.expanduser(), defaults, request_ram) if config else []
    if not served:
        raise typer.BadParameter("give a model, or --config", param_hint="MODEL")

    alone = len(served) == 1 and served[0].idle_seconds is None
    if replicas and not alone:
        raise RequestError("--replicas takes one model, which stays loaded.")
    if ray_address is not None and not (replicas and re.fullmatch(r"[^/]+:\d+", ray_address)):
        raise RequestError("--ray-address takes the HOST:PORT of Ray's head, and needs --replicas.")

    def ready(names: str) -> None:
        tell(f"Serving {names} at {url_of(listener)}")

    with logging_to_stderr(log_level), bind(host, port) as listener:
        if replicas:
            from headrace.server.replicas.launch import serve_replicas

            serve_replicas(served[0], replicas, ray_address, log_level, listener, ready, tell)
        elif alone:
            serve_model(served[0], listener, ready, tell)
        else:
            from headrace.server.supervisor.launch import supervise

            supervise(served, engine_args, settings, log_level, listener, ready, tell)


def _listed(given: list[str] | None) -> list[str]:
    return ",".join(given or ()).replace(",", " ").split()


def _host_name(given: str) -> str:
    """People paste the address that their client has, with its scheme and port."""
    return _split(given if "://" in given else f"//{given}").hostname or given


def _origin(given: str) -> str:
    """As a browser sends it: in lower case, with no path and no default port."""
    if given in ("*", "null"):
        return given
    if "://" not in given:
        raise RequestError(f"--allow-origin needs a scheme, as in http://{given}.")
    url = _split(given.lower())
    usual_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(usual_port)}"


def _split(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError as error:
        raise RequestError(f"Cannot read the address {url.lstrip('/')!r}: {error}.") from None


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
