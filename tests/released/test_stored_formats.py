"""Version 1 files that f51e6c3 wrote still open whole.

The samples come from a tiny random model. They show formats, not speeds: the machine's controls
were stubbed as calm, and one server played both sides of each gate.
"""

import json
from pathlib import Path

import pytest

from headrace.measure.gate.goldens import read_goldens
from headrace.measure.records import encode

SAMPLES = Path(__file__).parent / "samples"


@pytest.mark.parametrize("bundle", ["compare", "gate", "gate-prompts"])
def test_a_bundle_verifies(headrace, bundle):
    status, output, notes = headrace("verify", SAMPLES / bundle)
    assert status == 0 and "The hashes match" in output, notes


def test_goldens_are_read_whole():
    path = SAMPLES / "goldens.json"
    stored, read = json.loads(path.read_text()), json.loads(encode(read_goldens(path)))
    assert stored["cases"] and stored.items() <= read.items()


def test_a_trace_is_replayed_whole(headrace):
    status, output, _ = headrace("simulate", SAMPLES / "routing.trace", "--json")
    then, now = json.loads((SAMPLES / "routing.json").read_text()), json.loads(output)
    assert status == 0 and now["tokens"] == then["tokens"] > 0
    assert now["compute_seconds"] == pytest.approx(then["compute_seconds"])
    # Headrace's own policy may improve. The textbook ones depend on the routing alone.
    for old, new in zip(then["points"], now["points"], strict=True):
        for policy in ("lru", "optimal"):
            assert new["outcomes"][policy] == pytest.approx(old["outcomes"][policy])
