"""`auto`'s choice of a draft length, against made-up machines. No clock is read."""

from itertools import takewhile
from random import Random
from statistics import fmean

import pytest

from headrace.engine.speculative.draft_length import Batch, DraftLength

# A step's cost with 0 to 3 drafts, and how far single steps stray from it.
MACHINES = {
    "resident": ((1, 1.6, 1.9, 2.2), 0.02),
    "bound by the link": ((1, 1.65, 2.05, 2.5), 0.25),
    "bound by arithmetic": ((1, 2.1, 3.2, 4.3), 0.05),
    "dense": ((1, 1.1, 1.2, 1.3), 0.05),
}


class Decoding:
    def __init__(self):
        self.lengths, self._random = DraftLength(3), Random(0)

    def speed_up(self, costs, noise, chance, sequences=1, tokens=6000, if_wrong=0):
        """Over plain steps. Meanwhile the machine gets half as fast, and sometimes stalls."""
        batch, random, chosen = Batch(sequences, sequences), self._random, 0
        done = elapsed = 0
        while done < tokens:
            following = self.lengths.choose(batch)
            accepted = [
                len([*takewhile(lambda _: random.random() < chance, range(chosen))])
                for _ in range(sequences)
            ]
            for count in accepted:
                self.lengths.record_drafts(chosen, count)
            cost = costs[chosen] + if_wrong * (chosen - sum(accepted) / sequences)
            seconds = cost * random.lognormvariate(0, noise / sequences**0.5) * (1 + done / tokens)
            seconds += 50 * (random.random() < 0.005)
            self.lengths.record_step(batch, chosen, [chosen] * sequences, sum(accepted), seconds)
            done, elapsed = done + 1 + sum(accepted) / sequences, elapsed + cost
            chosen = following
        return done / elapsed


def best_speed_up(costs, chance):
    return max(sum(chance**d for d in range(n + 1)) / cost for n, cost in enumerate(costs))


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("sequences", "tokens"), [(1, 3000), (8, 1000)])
def test_it_never_loses_and_gets_most_of_any_gain(machine, sequences, tokens):
    costs, noise = MACHINES[machine]
    for chance in (0, 0.3, 0.5, 0.6, 0.7, 0.85, 1):
        found = Decoding().speed_up(costs, noise, chance, sequences, tokens)
        assert found > max(0.98, 0.92 * best_speed_up(costs, chance)), chance


def test_it_follows_the_text_and_keeps_batch_sizes_apart():
    decoding, resident = Decoding(), MACHINES["resident"]
    for chance, least in ((0, 0.98), (0.9, 1.35), (0, 0.98), (0.9, 1.35)):
        assert decoding.speed_up(*resident, chance, tokens=3000) > least
    assert decoding.speed_up(*MACHINES["bound by arithmetic"], 0.9, 32, tokens=500) > 0.98
    assert decoding.speed_up(*resident, 0.9, tokens=200) > 1.35


def test_it_gains_on_a_changing_text_where_wrong_drafts_cost_more():
    """They read experts that nothing else uses."""
    decoding, costs, chances = Decoding(), (1, 1.5, 1.9, 2.3), (0.9, 0.65) * 30
    found = [decoding.speed_up(costs, 0.06, each, tokens=256, if_wrong=0.85) for each in chances]
    assert fmean(found[::2]) > 1.04 and fmean(found[1::2]) > 0.97
