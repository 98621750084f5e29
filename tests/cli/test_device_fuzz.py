"""Lists of GPUs and of their budgets, as anyone might mistype them."""

import shlex
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.cli.options import parse_engine_options
from headrace.errors import HeadraceError

PIECES = "cuda", "cpu", "auto", ":", ",", " ", "0", "1", "-1", "²", "٣", "8GiB", "9" * 5000, "é"
TYPED = st.lists(st.sampled_from(PIECES), max_size=7).map("".join)


@settings(max_examples=500, deadline=None)
@given(device=TYPED | st.just("cuda:0,cuda:1"), vram=TYPED | st.just("8GiB"))
def test_they_are_read_or_refused_by_name(device, vram):
    with suppress(HeadraceError):
        read = parse_engine_options(shlex.join([f"--device={device}", f"--vram={vram}"]))
        assert read.device.startswith(("cuda", "auto", "cpu"))
