"""Grammars stay inside their memory while they generate."""

import itertools
import random
import string

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from headrace.errors import RequestError
from headrace.platform.memory import heap_growth, heap_mark
from headrace.sizes import MIB
from headrace.text import Tokenizer
from headrace.text.grammar.compiler import GrammarCompiler
from headrace.text.grammar.matchers import Matcher

pytestmark = pytest.mark.skipif(not heap_mark(), reason="needs glibc")

LETTERS = string.ascii_lowercase
ROOM = 2 * MIB
# A lexer state for each place, a state for each history, and parser rows that grow ever longer.
COUNTED = r"start: /[a-z]{20000}/"
HISTORIES = r"start: /[a-z]*[a-m][a-z]{24}!/"
NESTED = 'start: s "!"\ns: /[a-z]/ s | /[a-z]/'


@pytest.fixture(scope="module")
def tokenizer():
    """With long tokens, since each mask makes a state for every way in which one can go on."""
    draw = random.Random(0)
    words = {"".join(draw.choices(LETTERS, k=8)) for _ in range(100)}
    names = dict(zip(["<end>", "!", *LETTERS, *sorted(words)], itertools.count()))
    return Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE(names, [])))


def followed(tokenizer, room, sources, steps):
    """The last masks of replies that take turns, and the most memory that they held."""
    compiler = GrammarCompiler(tokenizer, [0], (), lambda: 2 * room)
    draw, masks, peak, mark = random.Random(0), [], 0, heap_mark()
    matchers = [Matcher(compiler.compile(source)) for source in sources]
    for matcher in matchers * steps:
        masks.append(matcher.mask().tolist())
        matcher.tokens.append(draw.randrange(2 + len(LETTERS), tokenizer.size))
        peak = max(peak, heap_growth(mark))
    return np.array(masks), peak


@pytest.mark.parametrize(
    ("sources", "steps"), [([HISTORIES], 120), ([COUNTED, HISTORIES] * 4, 30)], ids=["one", "many"]
)
def test_growing_lexers_stay_in_their_room_and_give_the_same_masks(tokenizer, sources, steps):
    right, unbounded = followed(tokenizer, 512 * MIB, sources, steps)
    masks, peak = followed(tokenizer, ROOM, sources, steps)
    assert (masks == right).all()
    assert unbounded > 4 * ROOM and peak < 1.25 * ROOM


def test_forks_give_their_room_back(tokenizer):
    grammar = GrammarCompiler(tokenizer, [0], (), lambda: 512 * MIB).compile("start: /[a-z]/+")
    matcher = Matcher(grammar, [2] * 2000)
    matcher.mask()
    before = grammar.nbytes
    for _ in range(50):
        matcher.fork().mask()
    assert before / 2 < grammar.nbytes < 2 * before


def test_a_grammar_that_takes_all_the_memory_to_compile_has_it_alone(tokenizer, monkeypatch):
    compiler = GrammarCompiler(tokenizer, [0], (), lambda: 2 * ROOM)
    running = Matcher(first := compiler.compile(COUNTED), [2])
    before = running.mask()
    monkeypatch.setattr("headrace.text.grammar.compiler.survives", lambda _, room: room > ROOM)
    compiler.compile(HISTORIES)
    assert not first.states and (running.mask() == before).all()


def test_a_regex_that_is_accepted_is_followed_to_its_end():
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    real = Tokenizer(tokenizers.Tokenizer.from_file(file))
    compiler = GrammarCompiler(real, [0], (), lambda: 16 * MIB)
    matcher = Matcher(compiler.compile(r"start: /(\w+ ?){50,200}/"))
    for token in real.encode("Rivers are natural streams of water that flow to an ocean " * 6):
        assert matcher.mask()[token // 32] >> token % 32 & 1
        matcher.tokens.append(token)


def test_a_reply_that_cannot_be_followed_in_the_room_fails_by_name(tokenizer):
    with pytest.raises(RequestError, match="set aside for grammars"):
        followed(tokenizer, MIB // 2, [NESTED], 1000)
