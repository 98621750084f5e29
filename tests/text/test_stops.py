import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chat_formats import summary
from support.chat_models import small_kit

from headrace.text import ChatPrompt, ReplyOptions
from headrace.text.reply.stops import StopSet, StopStrings


@pytest.mark.parametrize(
    ("stop", "shown"),
    [
        ("<|im_start|>", "one"),
        ("<|im_start|>user", "one"),
        ("e<|im_start|>u", "on"),
        ("<|im_start", "one"),
        ("<|im_start|>assistant", None),
        ("start", None),
    ],
)
def test_a_stop_string_that_spells_a_control_token_matches_it(stop, shown):
    kit = small_kit()
    parser = kit.reply(ChatPrompt([1]), ReplyOptions(stop=[stop])).parser()
    parts = [
        part for t in kit.tokenizer.encode("one<|im_start|>user\ntwo") for part in parser.push(t)
    ]
    assert summary(parts + parser.finish())[1] == (shown or "oneuser\ntwo")
    assert parser.stop_string == (shown and stop)


@settings(deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
    st.lists(st.text("abc", max_size=4)),
)
def test_text_ends_at_the_stop_that_is_complete_first_however_it_is_cut(strings, pieces):
    stops, text = StopStrings(StopSet(strings, {})), "".join(pieces)
    found = [
        (text.find(string) + len(string), text.find(string)) for string in strings if string in text
    ]
    assert (
        "".join(map(stops.push, pieces)) + stops.flush() == text[: min(found)[1] if found else None]
    )


def test_long_stops_that_nearly_match_cost_no_more_than_ones_that_never_do():
    def seconds(letter):
        stops = StopStrings(StopSet([f"{'a' * n}b".ljust(1024, "c") for n in range(448, 512)], {}))
        start = time.thread_time()
        for _ in range(1200):
            stops.push(letter)
        return time.thread_time() - start

    assert seconds("a") < 10 * seconds("z")
