"""The real engine over a backend that does no arithmetic.

The backend keeps token ids where a real one keeps keys and values, and a whole history where it
keeps recurrent state. So every token it draws shows that the engine gave it the right pages and
slots: it raises if a sequence's state disagrees with its pages.
"""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from headrace.backends.caches import between_snapshots, exported_bytes
from headrace.backends.placement import PAGE_TOKENS, Capacity, Placement
from headrace.backends.sampling import HostSampler, draw_token
from headrace.checkpoint.tensor import Extent, Tensor
from headrace.engine.engine import Engine
from headrace.engine.model_runner import ModelRunner
from headrace.layers.caches import Full
from headrace.layers.ops import Attention, Embedding, GatedDeltaNet, Linear, RMSNorm, RoPE
from headrace.layers.trace import Stage
from headrace.models import Model

UNWRITTEN = -1


def hollow_model(vocabulary_size, hybrid=False, layers=2):
    """A model whose tensors have no bytes. If hybrid, its even layers are recurrent."""

    def tensor(*shape):
        return Tensor("hollow", shape, None, Extent(Path("hollow"), 0, 0))

    one = tensor(1, 1)
    norm = RMSNorm(one, 1e-6)

    def mixer(index):
        if hybrid and index % 2 == 0:
            return GatedDeltaNet(1, 1, 1, 1, one, one, False, one, norm, False)
        return Attention(1, Full(1, 1), 1.0, RoPE(()))

    table = tensor(vocabulary_size, 1)
    streams = [Embedding(table)()]
    for index in range(layers):
        streams.append(mixer(index)(streams[-1]))
    return Model("scripted", 1 << 20, tuple(streams[1:]), Linear(table)(streams[-1]))


def small_capacity(context=4096, sequences=4, **changes):
    sizes = {
        "pages": -(-context // PAGE_TOKENS),
        "state_slots": sequences + 8,
        "step_rows": max(8, sequences),
        "chunk": 128,
        "pass_tokens": 1024,
    }
    return Capacity(context=context, sequences=sequences, **sizes | changes)


@dataclass
class FakeStep:
    backend: "FakeBackend"
    all_logits: list
    sampler: HostSampler
    uses: int
    rows: np.ndarray

    def tokens(self):
        return self.sampler.tokens

    def logits(self, row):
        assert self.backend.uses == self.uses, "a step was read after the backend was used again"
        return self.all_logits[row]

    def hidden(self):
        return self.rows


class FakeStore:
    """A unit is a page of token ids, or the whole history behind a recurrent state."""

    def __init__(self, backend, cache):
        self._backend = backend
        self._nbytes = exported_bytes(cache, backend.capacity)
        self._exported = []
        self.units = defaultdict(lambda: [UNWRITTEN] * PAGE_TOKENS)

    def copy(self, source, target):
        self._backend.uses += 1
        self.units[target] = list(self.units[source])

    def export(self, unit):
        """A few bytes cannot hold a history, so they only name it."""
        self._backend.uses += 1
        self._exported.append(list(self.units[unit]))
        return np.resize(np.array([len(self._exported) - 1], np.int32).view(np.uint8), self._nbytes)

    def import_(self, unit, data):
        self._backend.uses += 1
        self.units[unit] = list(self._exported[data[:4].view(np.int32)[0]])


class FakeStores(dict):
    def __init__(self, backend):
        self._backend = backend

    def __missing__(self, cache):
        return self.setdefault(cache, FakeStore(self._backend, cache))


class FakePrefill:
    def __init__(self, backend):
        self._backend = backend
        self._stream = {}  # by position
        self._histories = {}

    def room_for_embeddings(self, tokens):
        return None

    def run(self, trace, chunk, inputs):
        backend = self._backend
        assert self in backend.prefills
        for rows in inputs.values():
            self._stream.update(enumerate(rows, chunk.start))
        (history,) = backend.histories(trace, [chunk], self.read(chunk))
        assert self._histories.setdefault(chunk.end, history) == history, "two layers disagree"
        backend.pieces.append((trace.values[-1].op, chunk))
        backend.before("piece")

    def read(self, chunk):
        return np.stack([self._stream[at] for at in range(chunk.start, chunk.end)])

    def logits(self, head, start, end):
        history = self._histories[max(self._histories)]
        return np.stack([self._backend.logits_after(history[: at + 1]) for at in range(start, end)])

    def close(self):
        self._backend.prefills.remove(self)


class FakeBackend:
    """`logits_after(history)` is the model. `before(kind)` runs ahead of each "step" and after each
    "piece", a chunk's run through a layer, and may sleep or raise."""

    def __init__(self, capacity, logits_after, before=lambda kind: None):
        self.capacity = capacity
        self.placement = Placement(Stage(), capacity)
        self.logits_after = logits_after
        self.before = before
        self.steps = []  # the spans of each
        self.pieces = []  # (operation, span) of each
        self.uses = 0
        self.prefills = []  # those that are open
        self.most_prefills = 2
        self.stores = FakeStores(self)

    def lookup(self, embedding, tokens, out=None):
        return np.array(tokens, np.float32).reshape(-1, 1)

    def histories(self, trace, spans, rows):
        """For each span, every token up to its end, as all of the trace's caches have it."""
        assert sum(span.length for span in spans) == len(rows)
        self.uses += 1
        tokens, histories = iter(rows[:, 0].astype(int).tolist()), []
        for span in spans:
            own = [next(tokens) for _ in range(span.length)]
            first, *others = (
                (self._append if cache.paged else self._recur)(self.stores[cache].units, span, own)
                for cache in trace.caches
            )
            assert all(other == first for other in others), "two layers disagree about the past"
            histories.append(first)
        return histories

    def _append(self, pages, span, tokens):
        for position, token in enumerate(tokens, span.start):
            page = span.pages[position // PAGE_TOKENS]
            assert 0 <= page < self.capacity.pages
            pages[page][position % PAGE_TOKENS] = token
        past = [token for page in span.pages for token in pages[page]][: span.end]
        assert UNWRITTEN not in past, "a page was read before written"
        return past

    def _recur(self, states, span, tokens):
        assert all(0 <= slot < self.capacity.state_slots for slot in (span.state, *span.trail))
        past = states[span.state] if span.start else []
        assert len(past) == span.start and UNWRITTEN not in past, "the state is from elsewhere"
        history = past + tokens
        for part, slot in between_snapshots(span):
            if slot is not None:
                states[slot] = history[: part.end]
        for end, slot in enumerate(span.trail, span.start + 1):
            states[slot] = history[:end]
        if not span.trail:
            states[span.state] = history
        return history

    def forward(self, trace, spans, inputs):
        (rows,) = inputs.values()
        self.histories(trace, spans, rows)
        return rows

    def start_step(self, trace, spans, inputs, draws):
        (rows,) = inputs.values()
        assert len(spans) <= self.capacity.sequences
        assert len(draws) == len(rows) <= self.capacity.step_rows
        assert all(span.end <= self.capacity.context for span in spans)
        self.before("step")
        self.steps.append(list(spans))
        logits = np.stack(
            [
                self.logits_after(history[: at + 1])
                for span, history in zip(spans, self.histories(trace, spans, rows), strict=True)
                for at in range(span.start, span.end)
            ]
        )
        return FakeStep(self, logits, HostSampler(logits, draws, draw_token), self.uses, rows)

    def begin_prefill(self, span, longest_chunk):
        assert len(self.prefills) < self.most_prefills, "too many passes are open"
        assert not self.prefills or span.length <= self.capacity.chunk, "two long passes are open"
        assert span.length <= self.capacity.pass_tokens and longest_chunk <= self.capacity.chunk
        self.prefills.append(FakePrefill(self))
        return self.prefills[-1]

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
