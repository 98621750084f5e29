"""What the prefix cache keeps of a long context, and what it frees for experts."""

import numpy as np
import pytest
from support.engines import ask
from support.scripted import FakeBackend, hollow_model, small_capacity

from headrace.engine import Engine
from headrace.engine.cache import manager
from headrace.engine.model_runner import ModelRunner
from headrace.engine.requests import Request


def engine_with(borrowers=(), **sizes):
    capacity = small_capacity(64 * 100, **sizes)
    backend = FakeBackend(capacity, lambda past: np.zeros(100, np.float32))
    return Engine(
        ModelRunner(hollow_model(100, hybrid=False), capacity, backend), borrowers=borrowers
    )


def cached_tokens(engine, token, pages, max_tokens=1):
    reply = ask(engine, Request([token] * (64 * pages), max_tokens=max_tokens))
    return reply.stats.cached_tokens


@pytest.mark.parametrize(("lingering_pages", "kept"), [(12, 12), (None, 40)])
def test_short_prompts_fill_only_a_context_that_was_asked_for(lingering_pages, kept):
    free = []
    with engine_with(
        [lambda pages: free.append(sorted(pages))], lingering_pages=lingering_pages
    ) as engine:
        for token in range(20):
            cached_tokens(engine, token, 2)
        assert engine.status().pages.cached == kept and len(free[-1]) == 100 - kept
        assert free[-1][2:] == list(range(kept + 2, 100))  # in one run, which slots need
        assert cached_tokens(engine, 19, 2) == 127


def test_long_conversations_keep_their_pages_between_turns():
    with engine_with(lingering_pages=4) as engine:
        assert [cached_tokens(engine, token, 20) for token in (1, 2, 3)] == [0] * 3
        cached_tokens(engine, 4, 1)
        assert [cached_tokens(engine, token, 21) for token in (1, 2, 3)] == [64 * 20] * 3


@pytest.mark.parametrize("borrows", [False, True])
def test_stale_pages_are_freed_where_experts_can_use_them(monkeypatch, borrows):
    monkeypatch.setattr(manager, "STALE_TOKENS", 50)
    with engine_with([lambda pages: None] * borrows) as engine:
        cached_tokens(engine, 1, 20)
        cached_tokens(engine, 2, 1, max_tokens=30)
        cached_tokens(engine, 3, 1, max_tokens=30)
        assert cached_tokens(engine, 3, 1) == 63
        assert bool(cached_tokens(engine, 1, 20)) != borrows
