"""How much of --ram is set aside for requests."""

from dataclasses import replace

from headrace.models import Model
from headrace.planner import DoesNotFit, EngineArgs, Machine, Plan, make_plan
from headrace.planner.needs import USUAL_CONTEXT
from headrace.platform.memory import machine_memory
from headrace.server.settings import (
    AMPLE_REQUEST_RAM,
    LEAST_REQUEST_RAM,
    USUAL_REQUEST_RAM,
    Settings,
)


def with_request_ram(settings: Settings, asked: int | None, engine_args: EngineArgs) -> Settings:
    """By default a small share of the budget, but room for several prompts of full length."""
    if asked:
        return replace(settings, request_ram=asked, least_request_ram=asked)
    ram = engine_args.ram or machine_memory().available
    wanted = max(USUAL_REQUEST_RAM, ram // 32, 1024 * (engine_args.context or USUAL_CONTEXT))
    most = min(wanted, AMPLE_REQUEST_RAM)
    return replace(settings, request_ram=most, least_request_ram=LEAST_REQUEST_RAM)


def plan_with_requests(
    model: Model, machine: Machine, engine_args: EngineArgs, settings: Settings
) -> tuple[Plan, int]:
    """The plan, and its memory for requests, which is halved until the model fits."""
    least, nbytes = settings.least_request_ram or settings.request_ram, settings.request_ram
    while True:
        try:
            return make_plan(model, machine, replace(engine_args, other_ram=nbytes)), nbytes
        except DoesNotFit:
            if nbytes <= least:
                raise
            nbytes = max(least, nbytes // 2)
