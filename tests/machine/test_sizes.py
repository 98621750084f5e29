import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.errors import RequestError
from headrace.sizes import GIB, MIB, format_size, parse_size


@pytest.mark.parametrize(
    "text", ["8GiB", "8G", "8 gb", " 8gi ", "8.0 GIB", "8192M", "8\u00a0GB", str(8 * GIB), 8 * GIB]
)
def test_sizes_read_as_people_type_them(text):
    assert parse_size(text) == 8 * GIB


def test_fractions():
    assert (parse_size("7.5GiB"), parse_size(".5g")) == (7680 * MIB, 512 * MIB)


@pytest.mark.parametrize("text", ["", "GiB", "-1G", "0", "8 gigs", "1e9", "7,5G", "8GG", "nan", -5])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(RequestError, match="such as 8GiB"):
        parse_size(text)


@settings(derandomize=True, deadline=None)
@given(st.text() | st.text("0123456789. gGiBkm\n", max_size=8))
def test_no_text_raises_another_error(text):
    with contextlib.suppress(RequestError):
        assert parse_size(text) >= 1


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 1 << 50))
def test_a_printed_size_reads_back(nbytes):
    assert parse_size(format_size(nbytes)) == pytest.approx(nbytes, rel=0.006)
    assert nbytes <= parse_size(format_size(nbytes, round_up=True)) <= 1.011 * nbytes
