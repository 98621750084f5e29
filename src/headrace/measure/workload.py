"""Synthetic work: consecutive token ids, starting elsewhere for each repeat and sequence."""

from dataclasses import dataclass, replace

from headrace.backends.placement import PAGE_TOKENS
from headrace.errors import RequestError
from headrace.planner import EngineArgs
from headrace.planner.needs import USUAL_CONTEXT

FIRST_ID = 1024

# Published figures and the 0.1.0 release use these offsets, so that all route the same tokens.
_REPEAT_STRIDE = 4700
_WIDEST_SEQUENCE_STRIDE = 1400
_SEQUENCES_SPAN = 44800

_SLACK_TOKENS = 128  # for each sequence's last, partly filled page and its drafts


@dataclass(frozen=True)
class Workload:
    prompt: int
    decode: int
    sequences: int = 1

    def __str__(self) -> str:
        each = f"{self.prompt:,} + {self.decode:,}"
        return each if self.sequences == 1 else f"{self.sequences} x ({each})"

    def ids(self, repeat: int, vocabulary: int, first_id: int = FIRST_ID) -> list[list[int]]:
        """For each sequence its prompt and then `decode` more ids, wrapping at the vocabulary."""
        stride = min(_WIDEST_SEQUENCE_STRIDE, _SEQUENCES_SPAN // self.sequences)
        first = first_id + _REPEAT_STRIDE * repeat
        starts = [first + stride * sequence for sequence in range(self.sequences)]
        length = self.prompt + self.decode
        return [[(start + i) % vocabulary for i in range(length)] for start in starts]

    def require_room(self, context: int) -> None:
        """Sequences that took turns in a small context would time the waiting, not the work."""
        pages = -(-(self.prompt + self.decode + 1) // PAGE_TOKENS)
        if (needed := self.sequences * pages * PAGE_TOKENS) >= context + PAGE_TOKENS:
            raise RequestError(
                f"{self} tokens do not fit a context of {context:,}; "
                f"give --context {needed}, or measure less"
            )


def with_room(engine_args: EngineArgs, workloads: list[Workload]) -> EngineArgs:
    """Ask for enough sequences and, where the default is too small, enough context."""
    tokens = max(w.sequences * (w.prompt + w.decode + _SLACK_TOKENS) for w in workloads)
    context = engine_args.context or (tokens if tokens > USUAL_CONTEXT else None)
    return replace(engine_args, sequences=max(w.sequences for w in workloads), context=context)
