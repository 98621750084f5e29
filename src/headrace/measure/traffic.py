"""How many bytes of weights a decode step reads, and which tier served the experts."""

from statistics import fmean

from headrace.experts.counters import TierCounters
from headrace.models import Model

GB = 1e9


def expert_bytes(model: Model, uses: float) -> float | None:
    """None where the model has experts but no use was counted."""
    sizes = [moe.experts.expert_bytes for layer in model.layers for moe in layer.moes]
    if not sizes:
        return 0
    return uses * fmean(sizes) if uses else None


def weight_bytes(model: Model, steps: int, counters: TierCounters) -> float | None:
    """Every dense matrix once a step, and every counted use of an expert."""
    dense = sum(op.dense_bytes for op in model.stages()[0].ops)
    routed = expert_bytes(model, counters.uses)
    return None if routed is None else steps * dense + routed


def hit_rates(counters: TierCounters) -> dict[str, float] | None:
    """The share of expert uses that each tier served. None where no use was counted."""
    if not counters.uses:
        return None
    served = {"gpu": counters.gpu_hits, "ram": counters.ram_hits, "disk": counters.disk_reads}
    return {tier: round(uses / counters.uses, 4) for tier, uses in served.items()}
