"""`headrace pull`: download a model, or bring it up to date."""

from functools import partial
from typing import Annotated

import typer

from headrace.checkpoint.hub.names import parse_name
from headrace.cli.options import with_engine_options
from headrace.errors import BudgetError, DeviceError, HeadraceError, ModelError
from headrace.planner import EngineArgs
from headrace.planner.preflight import require_runnable


@with_engine_options
def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, hub-id:QUANT or URL.")],
    engine_args: EngineArgs,
    check: Annotated[
        bool, typer.Option(help="First check that the model runs here with these options.")
    ] = True,
) -> None:
    """Download a model or its update, and print its path. Run it again to resume."""
    from headrace.checkpoint.hub.model import HubModel  # its client is slow to import

    name = parse_name(model)
    if name is None:
        raise ModelError(f"{model!r} is not a hub id, such as owner/name or owner/name:Q4_K_M.")
    require = partial(require_runnable, engine_args=engine_args) if check else None
    try:
        print(HubModel(name, update=True).fetch(require))
    except (BudgetError, DeviceError) as error:
        raise HeadraceError(f"{error}. Add --no-check to download it anyway.") from error
