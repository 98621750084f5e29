"""The models on offer, and finding the one that a request names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from headrace.server.card import ModelCard
from headrace.server.http.errors import ApiError


@dataclass(frozen=True)
class Catalog:
    cards: Sequence[ModelCard]
    # How many more seconds a model stays in memory if nobody uses it; None if it is not there.
    stays: Callable[[ModelCard], float | None]

    def find(self, name: str) -> ModelCard:
        """A lone model answers to any name, and the first one to none."""
        if len(self.cards) == 1 or not name:
            return self.cards[0]
        for card in self.cards:
            if plain_name(card.name) == plain_name(name):
                return card
        names = ", ".join(card.name for card in self.cards)
        message = f"there is no model {name[:200]!r}; use one of {names}"
        raise ApiError(404, message, "model_not_found", "model")


def plain_name(name: str) -> str:
    """Ollama's clients add a tag to a name that has none, and some change its case."""
    return name.casefold().removesuffix(":latest")
