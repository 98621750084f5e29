"""What the live view polls."""

from dataclasses import asdict
from typing import Any

from headrace.platform.memory import peak_resident_bytes, resident_bytes
from headrace.server.card import ModelCard
from headrace.server.service import Service


def offer(names: list[str], chosen: ModelCard) -> dict[str, Any]:
    """What the chat's controls show, whether or not the chosen model is loaded."""
    return {
        "models": names,
        "sees": chosen.sees,
        "thinks": chosen.thinks,
        "thinking": chosen.thinking,
    }


def page_state(service: Service) -> dict[str, Any]:
    """Each layer's experts are a string of digits, one `Tier` each."""
    status, plan = service.engine.status(), service.engine.plan
    layers = sorted(status.residency.items())
    engine = {
        "context": service.engine.context,
        "plan": plan.as_dict() if plan else None,
        "resident_bytes": resident_bytes(),
        "peak_resident_bytes": peak_resident_bytes(),
        "running": status.running,
        "waiting": status.waiting,
        "prefill_tok_s": status.prefill_tok_s,
        "decode_tok_s": status.decode_tok_s,
        "problem": status.problem,
        "pages": asdict(status.pages),
        "totals": asdict(status.totals),
        "counters": asdict(status.counters),
        "experts": [(tiers + ord("0")).tobytes().decode() for _, tiers in layers],
    }
    return offer([service.name], service.card) | {"engine": engine}
