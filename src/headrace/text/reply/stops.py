"""Ending a reply at a stop string."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping

from headrace.text.tokenizer.base import any_of

# Decoded text never holds a surrogate, so these can stand in for tokens that are not shown.
_STAND_INS = range(0xD800, 0xE000)
_NO_STAND_INS = dict.fromkeys(_STAND_INS)


class StopSet:
    """A request's stop strings. One that spells a special token also matches the token."""

    def __init__(self, strings: Iterable[str], hidden: Mapping[str, int]) -> None:
        """`hidden` has the ids of the tokens that replies do not show, by their spellings."""
        self.originals = {string: string for string in strings if string}
        together = "\n".join(self.originals)
        # A stop such as "<|im_start" or "<|" is meant for the token too.
        cut = tuple(string for string in self.originals if len(string) > 1)
        named = (name for name in hidden if name in together or name.startswith(cut))
        characters = dict(zip(named if together else (), map(chr, _STAND_INS), strict=False))
        self.stand_ins = {hidden[name]: character for name, character in characters.items()}
        pattern = any_of(characters)
        for string in list(self.originals):
            self.originals[pattern.sub(lambda name: characters[name[0]], string)] = string
        for name, character in characters.items():
            if name.startswith(cut):
                self.originals[character] = min(filter(name.startswith, cut), key=len)
        self.longest = max(map(len, self.originals), default=0)
        self._sorted = sorted(self.originals)

    def could_begin(self, text: str) -> bool:
        at = bisect_left(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)

    @staticmethod
    def without_stand_ins(text: str) -> str:
        return text.translate(_NO_STAND_INS)


class StopStrings:
    """Passes text through up to the first stop string, holding back what may be its beginning."""

    def __init__(self, stops: StopSet) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def push(self, new: str) -> str:
        if not self._stops.originals:
            return new
        if self.matched is not None or not new:
            return ""
        text, old = self._held + new, len(self._held)
        found = [
            (start + len(string), start, original)
            for string, original in self._stops.originals.items()
            if (start := text.find(string, max(old - len(string) + 1, 0))) >= 0
        ]
        if found:
            # The one that ends first, so that the result does not depend on how text was cut.
            _, start, self.matched = min(found)
            self._held = ""
            return text[:start]
        # Each place is ruled out once, and never looked at again.
        safe = max(len(text) - self._stops.longest, 0)
        while not self._stops.could_begin(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
