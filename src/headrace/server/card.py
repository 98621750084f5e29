"""What can be said of a served model without running it."""

import hashlib
import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from headrace.checkpoint import Checkpoint
from headrace.engine.requests import SamplingParams
from headrace.errors import HeadraceError
from headrace.frontend.processor import Processor
from headrace.models import Model
from headrace.planner import Plan
from headrace.server.llamacpp.fim import fim_markers


@dataclass(frozen=True)
class Weights:
    format: str = ""
    nbytes: int = 0
    parameters: int = 0
    quant_type: str = ""  # of most of the parameters
    digest: str = ""  # of the files' names, sizes and times; their contents take too long

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Weights":
        counts: Counter[str] = Counter()
        for tensor in checkpoint.tensors.values():
            counts[tensor.quant_type.name] += math.prod(tensor.shape)
        stats = {file.name: file.stat() for file in checkpoint.files}
        marks = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        return cls(
            format="gguf" if checkpoint.is_gguf else "safetensors",
            nbytes=sum(stat.st_size for stat in stats.values()),
            parameters=counts.total(),
            quant_type=counts.most_common(1)[0][0],
            digest=hashlib.sha256(ascii(marks).encode()).hexdigest(),
        )


@dataclass(frozen=True)
class ModelCard:
    name: str
    created: int
    architecture: str
    weights: Weights
    context: int
    sequences: int
    ram: int  # as planned
    vram: int
    template: str | None
    generates: bool
    embeds: bool
    sees: bool
    thinks: bool  # can
    thinking: bool | None  # does, for a request that does not say; None leaves it to the template
    infills: bool
    sampling: SamplingParams  # for a request that sets none
    max_tokens: int | None

    @classmethod
    def of(
        cls, name: str, weights: Weights, model: Model, plan: Plan | None, processor: Processor
    ) -> "ModelCard":
        text, thinks = processor.text, False
        with suppress(HeadraceError):  # raw prompts need no usable template
            thinks = text.chat.thinks
        return cls(
            name=name,
            created=int(time.time()),
            architecture=model.architecture,
            weights=weights,
            context=processor.context,
            sequences=plan.capacity.sequences if plan else 1,
            ram=plan.ram.planned if plan else 0,
            vram=plan.vram.planned if plan and plan.vram else 0,
            template=text.template,
            generates=model.generates,
            embeds=bool(model.pooling and model.pooling.task == "embed"),
            sees=not processor.images.problem,
            thinks=thinks,
            thinking=processor.thinking,
            infills=fim_markers(text.tokenizer) is not None,
            sampling=processor.sampling({}),
            max_tokens=processor.max_tokens,
        )
