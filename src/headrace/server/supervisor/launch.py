"""Dividing the budgets between models, and serving them from worker processes."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_

from starlette.types import ASGIApp

from headrace.errors import HeadraceError, RequestError
from headrace.planner import EngineArgs, probe_machine
from headrace.planner.budgets import ram_budget
from headrace.platform.memory import peak_resident_bytes
from headrace.server.catalog import plain_name
from headrace.server.forwarding import Intake
from headrace.server.http.listening import HttpServer
from headrace.server.launch import ModelArgs, Report, run_server, serve_model, side_by_side
from headrace.server.log import logging_to_stderr
from headrace.server.settings import IDLE_SECONDS, Settings
from headrace.server.supervisor.app import create_app
from headrace.server.supervisor.child import running_child
from headrace.server.supervisor.pool import Budgets, ModelPool, ServedModel
from headrace.server.supervisor.survey import Survey, survey
from headrace.sizes import MIB, format_size

_GROWTH_BYTES = 24 * MIB  # modules imported late, and idle connections


def supervise(
    models: Sequence[ModelArgs],
    totals: EngineArgs,
    settings: Settings,
    log_level: str,
    listener: socket.socket,
    ready: Report,
    report: Report,
) -> None:
    """As `serve_model`. The budgets of `totals` bound this process and its workers together."""
    if any(args.engine_args.trace for args in models):
        raise RequestError("--trace records one model that stays loaded; serve that one alone.")
    ram = ram_budget(probe_machine(EngineArgs(device="cpu")), totals.ram)
    if ram.warning:
        report(ram.warning)
    reserved = peak_resident_bytes() + _GROWTH_BYTES + Intake(settings).most_bytes
    surveys: dict[str, Survey] = {}
    for args in side_by_side(models):
        found = asyncio.run(_surveyed(args, ram.nbytes, reserved, totals))
        name = found.card.name
        if surveys.setdefault(plain_name(name), found) is not found:
            raise RequestError(f"Two models are called {name}. Name each in a --config file.")
        report(f"{name} takes {_sizes(found.share)}. {' '.join(found.notes)}")
    # Free memory may have changed between surveys, and every share must fit.
    vram = reduce(or_, (one.all_vram | one.share.vram for one in surveys.values()))
    budgets = Budgets(ram.nbytes - reserved, vram)
    report(f"Together they may take {_sizes(budgets)}; the supervisor has {format_size(reserved)}.")

    served = [_served(one, log_level) for one in surveys.values()]
    pool = ModelPool(budgets)
    names = ", ".join(model.card.name for model in served)
    server = _Supervisor(create_app(served, pool, settings), settings, pool)
    run_server(server, listener, lambda: ready(names))


class _Supervisor(HttpServer):
    def __init__(self, app: ASGIApp, settings: Settings, pool: ModelPool) -> None:
        super().__init__(app, settings, on_deadline=pool.stop)
        self._pool = pool

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._pool.close()


async def _surveyed(args: ModelArgs, ram: int, reserved: int, totals: EngineArgs) -> Survey:
    try:
        async with running_child(partial(survey, args, ram, reserved, totals)) as child:
            found: Survey = await child.answer()
    except HeadraceError as error:
        raise HeadraceError(f"Cannot serve {args.name or args.model}. {error}") from None
    return found


def _served(found: Survey, log_level: str) -> ServedModel:
    args = found.args
    # The supervisor waits for replies itself, and stops a worker only when that is over.
    args = replace(args, settings=replace(args.settings, unloads=True, drain_seconds=0))
    idle_seconds = IDLE_SECONDS if args.idle_seconds is None else args.idle_seconds
    return ServedModel(found.card, found.share, partial(_work, args, log_level), idle_seconds)


def _work(
    args: ModelArgs, log_level: str, listener: socket.socket, ready: Callable[[], None]
) -> None:
    with logging_to_stderr(log_level):
        serve_model(args, listener, lambda name: ready())


def _sizes(budgets: Budgets) -> str:
    on_gpus = (
        f"{format_size(nbytes)} of {'GPU memory' if {*budgets.vram} == {0} else f'cuda:{ordinal}'}"
        for ordinal, nbytes in sorted(budgets.vram.items())
    )
    return " and ".join([f"{format_size(budgets.ram)} of RAM", *on_gpus])
