"""Loading one model, and serving it in this process."""

import gc
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.checkpoint import Checkpoint
from headrace.engine import load
from headrace.models import Model, build_model
from headrace.planner import EngineArgs, probe_machine
from headrace.planner.preflight import open_to_run
from headrace.platform.memory import stop_hoarding_freed_memory
from headrace.server.app import http_server
from headrace.server.budget import plan_with_requests
from headrace.server.card import Weights
from headrace.server.http.listening import HttpServer
from headrace.server.service import Service
from headrace.server.settings import AGENT_CONTEXT, Settings
from headrace.sizes import format_size
from headrace.text import TextKit, load_text

Report = Callable[[str], None]


@dataclass(frozen=True)
class ModelArgs:
    """What the operator chose for one model."""

    model: str
    engine_args: EngineArgs
    settings: Settings
    chat_template: Path | None = None
    name: str | None = None  # None: the checkpoint's
    idle_seconds: float | None = None


def side_by_side(models: Sequence[ModelArgs]) -> list[ModelArgs]:
    """One model's long context would keep the others from being loaded."""
    shares = len(models) > 1
    return [replace(m, engine_args=replace(m.engine_args, shares_memory=shares)) for m in models]


def open_model(args: ModelArgs) -> tuple[Checkpoint, TextKit, EngineArgs]:
    """Everything that comes before the memory plan, and so counts in it. The arguments that it
    returns have the memory for requests as their `other_ram`."""
    engine_args, settings = args.engine_args, args.settings
    least = settings.least_request_ram or settings.request_ram
    checkpoint = open_to_run(args.model, replace(engine_args, other_ram=least))
    text = load_text(checkpoint, args.chat_template)
    text.prepare()
    model, machine = build_model(checkpoint), probe_machine(engine_args)
    _, nbytes = plan_with_requests(model, machine, engine_args, settings)
    return checkpoint, text, replace(engine_args, other_ram=nbytes)


def serve_model(
    args: ModelArgs, listener: socket.socket, ready: Report, report: Report = lambda line: None
) -> None:
    """Until SIGTERM or Ctrl-C. `ready` gets the model's name, and `report` lines for the user."""
    with loaded_service(args, report) as service:
        run_server(http_server(service), listener, lambda: ready(service.name))


@contextmanager
def loaded_service(args: ModelArgs, report: Report) -> Iterator[Service]:
    checkpoint, text, engine_args = open_model(args)
    name, weights = args.name or checkpoint.name, Weights.of(checkpoint)
    settings = replace(args.settings, request_ram=engine_args.other_ram)
    if settings.request_ram < args.settings.request_ram:
        report(f"Only {format_size(settings.request_ram)} of the RAM is left for requests.")
    with (
        load(checkpoint, engine_args, report) as engine,
        closing(Service(engine, text, name, settings, weights)) as service,
    ):
        warn_of_short_context(engine.context, engine.model, report)
        yield service


def warn_of_short_context(context: int, model: Model, report: Report) -> None:
    if model.generates and context < AGENT_CONTEXT:
        remedy = "Raise --context, and the budgets if needed."
        if context == model.trained_context:
            remedy = "The model was trained on no more."
        report(
            f"Warning: the context is {context:,} tokens, and coding agents need "
            f"{AGENT_CONTEXT:,} or more. {remedy}"
        )


def tune_process() -> None:
    """For a process that does nothing but serve, once everything is loaded."""
    stop_hoarding_freed_memory()
    # A full collection of all that was imported and loaded would stall every stream.
    gc.collect()
    gc.freeze()


def run_server(server: HttpServer, listener: socket.socket, ready: Callable[[], None]) -> None:
    # uvicorn raises the signal again once it has drained, which must not be fatal.
    signal.signal(signal.SIGTERM, server.handle_exit)
    tune_process()
    ready()
    server.run([listener])
