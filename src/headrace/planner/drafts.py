"""Whether `--speculate auto` loads the MTP block. The engine can stop drafting, but cannot give
memory back, so the block is taken only where plain decoding loses next to nothing."""

from collections.abc import Callable
from dataclasses import replace

from headrace.errors import BudgetError, DeviceError, ModelError
from headrace.models import Model
from headrace.planner.engine_args import EngineArgs
from headrace.planner.needs import USUAL_CONTEXT, most_drafts_of
from headrace.planner.plan import Plan


def plan_with_drafts(
    plan_for: Callable[[EngineArgs], Plan], model: Model, engine_args: EngineArgs
) -> Plan:
    if engine_args.speculate != "auto":
        return plan_for(engine_args)
    plain = plan_for(replace(engine_args, speculate="off"))
    # Timing would choose the steps' widths, and with them the rounding and the routing's order.
    is_repeatable = engine_args.exact or engine_args.trace
    if is_repeatable or not (model.mtp and most_drafts_of(model.stages()[0].caches)):
        return plain
    try:
        drafting = plan_for(engine_args)
    except (BudgetError, DeviceError, ModelError):
        return plain.noted("The MTP block is left out, since it does not fit this machine.")
    if loss := _loss(plain, drafting):
        return plain.noted(
            f"The MTP block is left out, since it would {loss}; --speculate mtp loads it."
        )
    # A smaller budget only goes without the block.
    stages = (
        replace(stage, account=replace(stage.account, least=without.account.least))
        for stage, without in zip(drafting.stages, plain.stages, strict=True)
    )
    drafting = replace(drafting, stages=tuple(stages))
    return drafting.noted("The MTP block drafts tokens, whenever that is measured to be faster.")


def _loss(plain: Plan, drafting: Plan) -> str | None:
    if (drafting.device, drafting.host_layers) != (plain.device, plain.host_layers):
        return "move layers to the CPU"
    if drafting.capacity.context < min(plain.capacity.context, USUAL_CONTEXT):
        return "shorten the context"
    # It takes their room, and a wrong draft fetches experts that no token needs.
    accounts = (stage.account for stage in drafting.stages if stage.layers)
    if any(account.slot_bytes < account.footprint.full_slot_bytes for account in accounts):
        return "make more experts miss the cache"
    before, after = plain.capacity, drafting.capacity
    slower = after.chunk < before.chunk or after.pass_tokens < before.pass_tokens
    return "slow prompts down" if slower or drafting.layer_buffers < plain.layer_buffers else None
