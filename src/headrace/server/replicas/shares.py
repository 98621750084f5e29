"""What each replica may use, and what it asks Ray to set aside."""

from dataclasses import replace
from typing import Any

from headrace.planner import EngineArgs, Machine
from headrace.planner.budgets import Budget, ram_budget, vram_budget
from headrace.server.launch import Report


def replicas_per_gpu(replicas: int, gpus: int) -> int:
    return -(-replicas // gpus)


def on_one_machine(
    args: EngineArgs, replicas: int, machine: Machine, gpus: int, report: Report
) -> EngineArgs:
    """The replicas load side by side, and each would take all that it finds free."""

    def share(budget: Budget, sharers: int) -> int:
        if budget.warning:
            report(f"For {sharers} replicas together, {budget.warning}")
        return max(1, budget.nbytes // sharers)

    args = replace(
        args,
        ram=share(ram_budget(machine, args.ram and args.ram * replicas), replicas),
        threads=args.threads or max(1, machine.processors.useful_threads // replicas),
    )
    gpu = next(iter(machine.gpus), None)
    if not (gpus and gpu) or gpu.problem or gpu.unified:
        return args
    if (sharers := replicas_per_gpu(replicas, gpus)) == 1:
        return args
    (vram,) = args.vrams
    return replace(args, vram=share(vram_budget(gpu, vram and vram * sharers), sharers))


def placement(args: EngineArgs, replicas: int, gpus: int, *, local: bool) -> dict[str, Any]:
    """Options of the deployment. In a cluster, replicas share only what they have a budget of."""
    actor: dict[str, float] = {"num_cpus": 0}
    if gpus:
        actor["num_gpus"] = 1 / replicas_per_gpu(replicas, gpus) if args.vram or local else 1
    if local:
        return {"ray_actor_options": actor}
    if not args.ram:
        return {"ray_actor_options": actor, "max_replicas_per_node": 1}
    return {"ray_actor_options": actor | {"memory": args.ram, "num_cpus": args.threads or 0}}
