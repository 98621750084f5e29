"""The reference's bookkeeping: steps, batches, pages, trails. Its arithmetic is in tests/models."""

import numpy as np
import pytest
from support.forward import logit_error, reference_logits, runner_on, whole_placement
from support.tiny_models import load_model, quick_model, random_tokens

from headrace.backends.protocol import Span
from headrace.backends.reference.backend import ReferenceBackend
from headrace.backends.reference.maths import route
from headrace.backends.sampling import GREEDY, NOT_FINITE
from headrace.layers.ops import Router

TOKENS = random_tokens(70)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(quick_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2))


@pytest.fixture
def backend(model):
    return ReferenceBackend(whole_placement(model, 128, sequences=2, state_slots=5))


def step(backend, model, spans, tokens):
    return runner_on(backend, model).start_step(spans, tokens, [GREEDY] * len(tokens))


def assert_last_row(result, row, model, tokens):
    expected = reference_logits(model, tokens)[-1]
    np.testing.assert_allclose(result.logits(row), expected, atol=2e-3)
    assert result.tokens()[row] == expected.argmax()


def test_two_sequences_on_scattered_pages(backend, model):
    other = random_tokens(9, seed=1)
    step(backend, model, [Span(0, 69, [3, 0], 1), Span(0, 7, [2], 0)], TOKENS[:69] + other[:7])
    spans = [Span(7, 2, [2], 0), Span(69, 1, [3, 0], 1)]
    result = step(backend, model, spans, other[7:] + TOKENS[69:])
    assert_last_row(result, 1, model, other)
    assert_last_row(result, 2, model, TOKENS)


@pytest.mark.parametrize("kept", range(4))
def test_a_trail_allows_going_back_to_any_token(backend, model, kept):
    step(backend, model, [Span(0, 10, [0], 0)], TOKENS[:10])
    step(backend, model, [Span(10, 3, [0], 0, trail=[1, 2, 3])], TOKENS[10:13])
    result = step(backend, model, [Span(10 + kept, 1, [0], kept)], [7])
    assert_last_row(result, 0, model, [*TOKENS[: 10 + kept], 7])


def test_copies_fork_a_sequence(backend, model):
    step(backend, model, [Span(0, 10, [0], 0)], TOKENS[:10])
    for store in backend.stores.values():
        store.copy(0, 1)
    result = step(backend, model, [Span(10, 1, [0], 0), Span(10, 1, [1], 1)], [7, 8])
    assert_last_row(result, 0, model, [*TOKENS[:10], 7])
    assert_last_row(result, 1, model, [*TOKENS[:10], 8])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_reading_what_was_never_written_shows(backend, model):
    assert step(backend, model, [Span(5, 1, [0], 0)], [7]).tokens() == [NOT_FINITE]


def test_q8_cache_rounds_a_little(model):
    error = logit_error(
        reference_logits(model, TOKENS, kv_type="q8"), reference_logits(model, TOKENS)
    )
    assert 1e-3 < error < 1e-2


def test_router_ties_go_to_the_lower_id():
    experts, weights = route(np.float32([[1, 2, 1, 2, 1]]), Router(None, 3))
    assert experts.tolist() == [[1, 3, 0]]
    np.testing.assert_allclose(weights, np.array([[np.e, np.e, 1]]) / (2 * np.e + 1), rtol=1e-6)
