"""Memory for images. Unless it is asked for, it is taken only where text loses nothing."""

from collections.abc import Callable
from dataclasses import replace

from headrace.models import Model
from headrace.planner.budgets import ram_budget
from headrace.planner.engine_args import IMAGE_TOKENS, EngineArgs
from headrace.planner.machine import Machine
from headrace.planner.needs import RESIDENT_SLACK, USUAL_CONTEXT
from headrace.planner.plan import Plan
from headrace.sizes import format_size
from headrace.vision.encoder import image_bytes


def plan_with_images(
    plan_for: Callable[[EngineArgs], Plan], model: Model, machine: Machine, engine_args: EngineArgs
) -> Plan:
    asked, tower = engine_args.image_tokens, model.tower
    if tower is None or asked == 0:
        plan = plan_for(engine_args)
        return plan.noted(f"Images are refused. {model.tower_problem}") if asked else plan
    tokens = asked or IMAGE_TOKENS
    nbytes = image_bytes(tower, tokens, engine_args.threads or machine.processors.useful_threads)
    if asked:
        plan = plan_for(replace(engine_args, other_ram=engine_args.other_ram + nbytes))
    else:
        plan = plan_for(engine_args)
        ram, most = plan.ram, plan.ram.budget
        if not (engine_args.ram or (plan.gpus and machine.is_unified)):
            most = ram_budget(machine, None).free  # for seconds, other programs' room will do
        if ram.planned + nbytes + RESIDENT_SLACK > most:
            if plan.capacity.context > (engine_args.context or USUAL_CONTEXT):
                modest = replace(engine_args, shares_memory=True)
                return plan_with_images(plan_for, model, machine, modest)
            return plan.noted(
                f"Images are refused, since no RAM is spare; --image-tokens {tokens} sets "
                f"{format_size(nbytes)} aside for them.",
            )
        footprint = replace(ram.footprint, runtime=ram.footprint.runtime + nbytes)
        budget = max(ram.budget, ram.planned + nbytes)
        host = replace(plan.stages[0], account=replace(ram, budget=budget, footprint=footprint))
        plan = replace(plan, stages=(host, *plan.gpus))
    source = tower.checkpoint.files[0].name if model.is_gguf else "the model's vision tower"
    return replace(plan, image_tokens=tokens).noted(
        f"Images of up to {tokens:,} tokens are read by {source}, on the CPU, "
        f"in {format_size(nbytes)}.",
    )
