"""Engines over the NumPy backend, and ways to collect what an engine sends."""

import re
from dataclasses import dataclass, replace
from itertools import cycle
from queue import SimpleQueue

import numpy as np

from headrace.backends.placement import Placement
from headrace.backends.reference.backend import ReferenceBackend
from headrace.engine.model_runner import ModelRunner
from headrace.engine.requests import Failed, Finished, Token
from headrace.engine.speculative.draft_length import DraftLength
from headrace.text.grammar.constraints import Binding, ReplyConstraint
from headrace.text.grammar.grammars import output_grammar
from headrace.text.loading import load_text
from headrace.text.parsers.reasoning import ReasoningParser
from headrace.text.reply.options import OutputFormat
from support.scripted import small_capacity

PATIENCE_SECONDS = 300


def reference_runner(model, host_layers=None, **sizes):
    """With `host_layers`, a second NumPy backend stands in for the GPU."""
    capacity = small_capacity(**sizes)
    host, gpu = (
        ReferenceBackend(Placement(s, capacity)) for s in model.stages(host_layers, mtp=True)
    )
    if host_layers is None:
        return ModelRunner(model, capacity, host, mtp=True)
    return ModelRunner(model, capacity, host, gpu, host_layers=host_layers, mtp=True)


def choose_lengths(monkeypatch, *lengths):
    """Have `auto` take these draft lengths in turn, whatever it measures."""
    turns = cycle(lengths)
    monkeypatch.setattr(DraftLength, "choose", lambda self, batch: next(turns))


@dataclass
class NoRepeats:
    """A constraint that allows the tokens below 32, but none twice in a row."""

    last: int = 0

    def allowed(self):
        return ~np.array([1 << self.last], np.uint32)

    def advance(self, token):
        assert token != self.last
        self.last = token

    def fork(self):
        return replace(self)


def in_pairs(checkpoint):
    """A real grammar: token 4, then token 5 or 6, again and again."""
    text = load_text(checkpoint)
    a, b, c = (re.escape(text.tokenizer.token_bytes(token).decode()) for token in (4, 5, 6))
    grammar = text.grammars.compile(output_grammar(OutputFormat("regex", f"({a}({b}|{c}))*")))
    return ReplyConstraint(text.grammars, ReasoningParser("<think>", "</think>"), Binding(grammar))


class Reply:
    """A listener that keeps a request's events."""

    def __init__(self):
        self.events = []
        self._queue = SimpleQueue()

    def __call__(self, event):
        self._queue.put(event)

    def until(self, kind):
        while not (self.events and isinstance(self.events[-1], kind)):
            self.events.append(self._queue.get(timeout=PATIENCE_SECONDS))
        return self.events[-1]

    @property
    def ending(self):
        return self.until(Finished | Failed)

    @property
    def stats(self):
        assert isinstance(self.ending, Finished), self.ending
        return self.ending.stats

    @property
    def tokens(self):
        assert isinstance(self.ending, Finished), self.ending
        return [event for event in self.events if isinstance(event, Token)]

    @property
    def ids(self):
        return [token.id for token in self.tokens]


def ask(engine, request):
    """Run one request to its end."""
    (reply,) = ask_all(engine, [request])
    return reply


def ask_all(engine, requests, **options):
    replies = [Reply() for _ in requests]
    engine.submit_all(zip(requests, replies, strict=True), **options)
    for reply in replies:
        reply.until(Finished | Failed)
    return replies
