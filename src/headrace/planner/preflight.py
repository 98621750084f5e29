"""Refusing a hub model from its headers, before its weights are downloaded."""

from functools import partial
from pathlib import Path

from headrace.checkpoint import Checkpoint, open_checkpoint
from headrace.models import build_model
from headrace.planner.engine_args import EngineArgs
from headrace.planner.machine import probe_machine
from headrace.planner.planning import make_plan


def require_runnable(checkpoint: Checkpoint, engine_args: EngineArgs) -> None:
    make_plan(build_model(checkpoint), probe_machine(engine_args), engine_args)


def open_to_run(model: str | Path, engine_args: EngineArgs) -> Checkpoint:
    """As `open_checkpoint`, but only a model that can run with these arguments is downloaded."""
    check = partial(require_runnable, engine_args=engine_args)
    return open_checkpoint(model, check, engine_args.lora)
