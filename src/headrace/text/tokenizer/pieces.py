"""Tokenizing a long text in bounded pieces, with the ids that the whole would give.

The library needs hundreds of bytes for each character that it is given at once, and no place is
safe to cut in every script and vocabulary. So pieces overlap, and are joined at a token on which
both agree. A sequence is the BPE of its text if each neighbouring pair is, so the result is exact.
"""

from collections.abc import Callable, Iterator

PIECE = 16_384  # characters
_OVERLAP = 1024
_LONGEST_TOKEN = 256

Encode = Callable[[str], list[int]]


def encode_in_pieces(encode: Encode, text: str, lead: str) -> Iterator[tuple[list[int], bool]]:
    """Runs of ids, each with whether it is the last.

    `lead` goes before each later piece, to take the space that some tokenizers put before a text.
    """
    start, end, given, before = 0, PIECE, 0, ""
    ids = encode(text[:end])
    while end < len(text):
        if joint := _joint(encode, text, end, ids, lead):
            restart, head, left = joint
            following = encode(lead + text[restart : end + PIECE])
            if following[: len(head)] == head:
                yield ids[given : len(ids) - left], False
                start, end, given, before, ids = restart, end + PIECE, len(head), lead, following
                continue
        end += end - start
        ids = encode(before + text[start:end])
    yield ids[given:], True


def _joint(
    encode: Encode, text: str, end: int, ids: list[int], lead: str
) -> tuple[int, list[int], int] | None:
    """Where to start the next piece, its tokens up to the joint, and how many of `ids` are past it.

    In a run of digits or of one character, only some starts are in step with what came before.
    """
    for restart in range(end - _OVERLAP, end - _OVERLAP + _LONGEST_TOKEN):
        tail = encode(lead + text[restart:end])
        shared = len(tail) // 2
        if shared and ids[shared - len(tail) :] == tail[shared:]:
            return restart, tail[: shared + 1], len(tail) - shared - 1
    return None
