"""How much the prefix cache keeps, where an empty page is of use too."""

from headrace.backends.placement import Capacity

CONVERSATIONS = 4
# Tokens generated since a page was last used. By then the experts that it displaces have cost
# several times what it takes to compute the page again.
STALE_TOKENS = 32768


class Allowance:
    """The pages that may linger. It follows the longest of the recent sequences, so that a long
    conversation keeps its pages between turns, and many short prompts do not fill a long context.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._least = capacity.lingering_pages or capacity.pages
        self._longest = self._seen_at = 0

    def note(self, pages: int, now: int) -> None:
        """A sequence of so many pages has ended."""
        if pages >= self._longest or now - self._seen_at > STALE_TOKENS:
            self._longest, self._seen_at = pages, now

    @property
    def pages(self) -> int:
        return max(self._least, CONVERSATIONS * self._longest)
