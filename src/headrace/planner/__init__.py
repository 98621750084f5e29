"""What the machine has, and a pure function from model, machine and arguments to a memory plan."""

from headrace.planner.engine_args import EngineArgs
from headrace.planner.machine import Machine, probe_machine
from headrace.planner.plan import Account, Plan
from headrace.planner.planning import DoesNotFit, make_plan

__all__ = ["Account", "DoesNotFit", "EngineArgs", "Machine", "Plan", "make_plan", "probe_machine"]
