"""The model as the routes see it."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache

from headrace.engine import Engine
from headrace.frontend.choice import Choice
from headrace.frontend.images import ImageReader
from headrace.frontend.pooling import Pooler
from headrace.frontend.processor import Processor
from headrace.models import Model
from headrace.planner import Plan
from headrace.platform.processors import usable_processors
from headrace.server.allowance import Allowance
from headrace.server.card import ModelCard, Weights
from headrace.server.http.errors import ApiError, shutting_down
from headrace.server.metrics import Metrics
from headrace.server.run import Pump, Run
from headrace.server.settings import Settings
from headrace.server.store import Store
from headrace.text import TextKit

logger = logging.getLogger("headrace.server")

PREPARING_THREADS = 2  # so that one slow grammar holds up nobody else
_REMEMBERED_NOTES = 256
_REMEMBERED_TOKENS = 2048


def processor_for(
    text: TextKit, context: int, settings: Settings, model: Model, plan: Plan | None
) -> Processor:
    defaults, thinking = settings.sampling, settings.thinking
    images = ImageReader.of(model, plan, text)
    return Processor(
        text, context, greedy=False, defaults=defaults, thinking=thinking, images=images
    )


class Service:
    def __init__(
        self,
        engine: Engine,
        text: TextKit,
        name: str,
        settings: Settings,
        weights: Weights | None = None,
    ) -> None:
        self.engine = engine
        self.text = text
        self.name = name
        self.settings = settings
        self.processor = processor_for(text, engine.context, settings, engine.model, engine.plan)
        self.card = ModelCard.of(
            name, weights or Weights(), engine.model, engine.plan, self.processor
        )
        self.allowance = Allowance(settings.request_ram)
        text.grammar_bytes = self.allowance.grammar_bytes
        # Counting, and a request's prompts together, may pass the context as far as memory allows.
        self.most_tokens = max(engine.context, self.allowance.preparing.nbytes // 192)
        self.pooler = Pooler(engine.model, self.processor, self.most_tokens)
        self.conversations = Store(self.allowance.stored_bytes)
        self.metrics = Metrics(engine, self.allowance)
        self.threads = ThreadPoolExecutor(PREPARING_THREADS, "headrace-prepare")
        # One for each request in hand. Its result is why the request cannot go on.
        self.interruptions: set[asyncio.Future[ApiError]] = set()
        self.token_bytes = lru_cache(_REMEMBERED_TOKENS)(text.tokenizer.token_bytes)
        self._noted: set[str] = set()

    def start(self, choices: Sequence[Choice]) -> Run:
        return Run(self.engine, self._pump, choices)

    def interrupt_all(self) -> None:
        for interruption in self.interruptions:
            if not interruption.done():
                interruption.set_result(shutting_down())

    def note_skipped(self, what: str, name: object) -> None:
        """Log that part of a request was left out, once, since agents repeat it every turn."""
        line = f"skipped the {what} {ascii(name)[:80]}"
        if line not in self._noted and len(self._noted) < _REMEMBERED_NOTES:
            self._noted.add(line)
            logger.warning(line)

    def close(self) -> None:
        self.threads.shutdown(cancel_futures=True)

    @cached_property
    def _pump(self) -> Pump:
        plan = self.engine.plan
        computing = plan.threads if plan and plan.host_layers else 0
        return Pump(spare_core=computing < usable_processors().logical)
