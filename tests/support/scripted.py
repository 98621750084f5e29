"""The real engine over a backend that does no arithmetic.

The backend keeps token ids where a real one keeps keys and values, and a whole history where it
keeps recurrent state. So every token it draws shows that the engine gave it the right pages and
slots: it raises if a sequence's state disagrees with its pages.
"""

import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from headrace.backends.blocks import (
    MLP,
    Attention,
    Embedding,
    GatedDeltaNet,
    GatedUnit,
    LMHead,
    Projection,
    RMSNorm,
    RoPE,
)
from headrace.backends.placement import PAGE_TOKENS, Capacity
from headrace.backends.sampling import HostSampler, draw_token
from headrace.checkpoint.tensor import Extent, Tensor
from headrace.engine.engine import Engine
from headrace.engine.model_runner import ModelRunner
from headrace.models.decoder import Layer, Model

UNWRITTEN = -1


def hollow_model(vocabulary_size, hybrid=False, layers=2):
    """A model whose tensors have no bytes. If hybrid, its even layers are recurrent."""

    def tensor(*shape):
        return Tensor("hollow", shape, None, Extent(Path("hollow"), 0, 0))

    one = tensor(1, 1)
    norm = RMSNorm(one, 1e-6)

    def layer(index):
        inputs = Projection(norm, (one,))
        if hybrid and index % 2 == 0:
            mixer = GatedDeltaNet(inputs, one, 1, 1, 1, 1, one, one, False, one, norm, False)
        else:
            mixer = Attention(inputs, one, 1, 1, 1, 1.0, RoPE((), False))
        return Layer(mixer, MLP(norm, GatedUnit(one, one, one)))

    table = tensor(vocabulary_size, 1)
    stack = tuple(layer(index) for index in range(layers))
    return Model("scripted", 1 << 20, Embedding(table), stack, LMHead(norm, table))


def small_capacity(context=4096, sequences=4, **changes):
    sizes = {
        "pages": -(-context // PAGE_TOKENS),
        "state_slots": sequences + 8,
        "step_rows": max(8, sequences),
        "chunk": 128,
        "window": 1024,
    }
    return Capacity(context=context, sequences=sequences, **sizes | changes)


@dataclass
class FakeBatch:
    spans: list
    tokens: list
    histories: list = field(default_factory=list)  # per span: every token up to its end

    def by_span(self):
        row = 0
        for span in self.spans:
            yield span, self.tokens[row : row + span.length]
            row += span.length

    def observe(self, histories):
        assert self.histories in ([], histories), "two layers disagree about a sequence's past"
        self.histories = histories

    def history(self, row):
        for span, history in zip(self.spans, self.histories, strict=True):
            if row < span.length:
                return history[: span.start + row + 1]
            row -= span.length
        raise IndexError(row)


@dataclass
class FakeStep:
    backend: "FakeBackend"
    all_logits: list
    sampler: HostSampler
    uses: int

    def tokens(self):
        return self.sampler.tokens

    def logits(self, row):
        assert self.backend.uses == self.uses, "a step was read after the backend was used again"
        return self.all_logits[row]


class FakeBackend:
    """`logits_after(history)` is the model. `before(kind)` runs ahead of each "step" and "piece",
    and may sleep or raise."""

    def __init__(self, capacity, logits_after, before=lambda kind: None):
        self.capacity = capacity
        self.logits_after = logits_after
        self.before = before
        self.steps = []  # the spans of each
        self.pieces = []  # (mixer, span) of each
        self.uses = 0
        self.prompt = None
        self._pages = {}
        self._states = {}

    def embed(self, embedding, tokens):
        return np.array(tokens, np.float32).reshape(-1, 1)

    def batch(self, spans, hidden):
        assert sum(span.length for span in spans) == len(hidden)
        return FakeBatch(list(spans), hidden[:, 0].astype(int).tolist())

    def read_hidden(self, batch):
        return self.embed(None, batch.tokens)

    def project(self, batch, projection):
        self.uses += 1

    def attend(self, batch, block, projected):
        self._mixer = block
        if block not in self._pages:
            self._pages[block] = np.full((self.capacity.pages, PAGE_TOKENS), UNWRITTEN)
        cache = self._pages[block]
        for span, tokens in batch.by_span():
            positions = np.arange(span.start, span.start + span.length)
            cache[np.array(span.pages)[positions // PAGE_TOKENS], positions % PAGE_TOKENS] = tokens
        pasts = [cache[list(s.pages)].ravel()[: s.start + s.length] for s in batch.spans]
        assert all(past.min() != UNWRITTEN for past in pasts), "a page was read before written"
        batch.observe([past.tolist() for past in pasts])

    def delta_rule(self, batch, block, projected):
        self._mixer = block
        histories = []
        for span, tokens in batch.by_span():
            assert all(0 <= slot < self.capacity.state_slots for slot in (span.state, *span.trail))
            past = self._states[block, span.state] if span.start else []
            assert len(past) == span.start, "the state is from another position"
            histories.append(past + tokens)
            for index, slot in enumerate(span.trail):
                self._states[block, slot] = past + tokens[: index + 1]
            if not span.trail:
                self._states[block, span.state] = past + tokens
        batch.observe(histories)

    def add_projection(self, batch, matrix, inputs, scale):
        pass

    def add_feed_forward(self, batch, block, scale):
        pass

    def start_step(self, spans, hidden, forward, head, draws):
        assert len(spans) <= self.capacity.sequences
        assert len(draws) == len(hidden) <= self.capacity.step_rows
        assert all(span.start + span.length <= self.capacity.context for span in spans)
        self.before("step")
        self.steps.append(list(spans))
        batch = self.batch(spans, hidden)
        forward(batch)
        logits = self.logits(batch, head, range(len(draws)))
        return FakeStep(self, logits, HostSampler(logits, draws, draw_token), self.uses)

    def begin_prompt(self, prompt, longest_piece):
        assert self.prompt is None, "two prompts are open"
        assert prompt.length <= self.capacity.window and longest_piece <= self.capacity.chunk
        self.prompt = prompt

    def end_piece(self, batch):
        assert self.prompt is not None
        self.pieces.append((self._mixer, batch.spans[0]))
        self.before("piece")

    def end_prompt(self):
        self.prompt = None

    def logits(self, batch, head, rows):
        return np.stack([self.logits_after(batch.history(row)) for row in rows])

    def copy_state(self, block, source, target):
        self.uses += 1
        self._states[block, target] = self._states[block, source]

    def copy_page(self, source, target):
        self.uses += 1
        for cache in self._pages.values():
            cache[target] = cache[source]

    def close(self):
        pass


class ScriptedEngine(Engine):
    """Answers each prompt with `reply(prompt)`, then repeats that reply's last token.

    The scripted token leads the others by 30 logits, so it wins at any usual temperature unless
    it is masked. Each step and piece takes `delay` seconds. `.requests` lists what was submitted.
    """

    def __init__(
        self, reply, vocabulary_size, *, context=4096, sequences=4, delay=0.0, hybrid=False, **sizes
    ):
        self.reply = reply
        self.delay = delay
        self.requests = []
        self._scripts = {}  # by the prompt's length, then the prompt
        capacity = small_capacity(context, sequences, **sizes)
        self.backend = FakeBackend(capacity, self._logits_after, self._wait)
        super().__init__(ModelRunner(hollow_model(vocabulary_size, hybrid), capacity, self.backend))

    def submit_all(self, requests, **options):
        requests = list(requests)
        for request, _ in requests:
            self.requests.append(request)
            prompt = tuple(request.prompt)
            self._scripts.setdefault(len(prompt), {})[prompt] = list(self.reply(list(prompt)))
        return super().submit_all(requests, **options)

    def _wait(self, kind):
        if self.delay:
            time.sleep(self.delay)

    def _logits_after(self, history):
        logits = np.zeros(self.model.vocabulary_size, np.float32)
        for length in sorted(self._scripts, reverse=True):
            if length <= len(history) and (
                script := self._scripts[length].get(tuple(history[:length]))
            ):
                logits[script[min(len(history) - length, len(script) - 1)]] = 30
                break
        return logits
