"""A prompt's logprobs, kept with its pages, so that prompts with a common start score it once.

A table has a row for each token: its logprob, then each alternative's id and logprob.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from headrace.backends.placement import PAGE_TOKENS
from headrace.engine.cache.radix import Node
from headrace.engine.requests import Logprobs, PromptScores, Request

Table = NDArray[np.float64]

_MOST_ALTERNATIVES = 5  # so that the tables fit the plan's allowance for each token


def new_table(request: Request, vocabulary_size: int) -> Table | None:
    """None if this request's scores are not cached."""
    alternatives = request.prompt_logprobs
    if alternatives is None or alternatives > min(_MOST_ALTERNATIVES, vocabulary_size):
        return None
    if request.keep_prompt_logits or not request.reuse:
        return None
    return np.zeros((len(request.prompt), 1 + 2 * alternatives))


def write(table: Table, scores: PromptScores) -> None:
    for row, each in enumerate(scores.logprobs or (), scores.start):
        table[row] = each.logprob, *chain(*each.top)


def read(table: Table, start: int, end: int) -> PromptScores:
    logprobs = tuple(
        Logprobs(logprob, tuple(zip(map(int, top[::2]), top[1::2], strict=True)))
        for logprob, *top in table[start:end].tolist()
    )
    return PromptScores(start, logprobs, None)


def remember(node: Node, rows: Table) -> None:
    if node.scores is None or rows.size > node.scores.size:
        node.scores = rows.copy()


def recall(table: Table, path: Sequence[Node], matched: int) -> int:
    """Fill in the first rows from these pages, and say how many."""
    known, width = 0, table.shape[1]
    for node in path:
        if node.scores is None or node.scores.shape[1] < width:
            break
        rows = node.scores[: matched - known, :width]
        table[known : known + len(rows)] = rows
        known += len(rows)
        if len(rows) < PAGE_TOKENS:
            break
    return known
