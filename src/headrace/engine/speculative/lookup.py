"""Drafts by prompt lookup: whatever followed the text's last few tokens the time before."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

SHORTEST_MATCH = 2
LONGEST_MATCH = 8


class Lookup:
    """Follows one growing sequence. Its tokens are kept as the characters of a string, because
    `str.rfind` searches faster than an index could be built in Python."""

    def __init__(self) -> None:
        self._text = ""

    def continuation(self, tokens: Sequence[int], most: int) -> tuple[list[int], int]:
        """What followed the latest of the longest matches, and how many tokens matched."""
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        end, matched = len(tokens) - 1, 0
        for length in range(SHORTEST_MATCH, LONGEST_MATCH + 1):
            start = self._text.rfind(self._text[-length:], 0, end)
            if start < 0:
                break
            end, matched = start + length, length
        if not matched:
            return [], 0
        # A match close to the end means the text is cycling, so the draft goes round again.
        return list(islice(cycle(tokens[end : end + most]), most)), matched
