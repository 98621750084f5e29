"""Byte counts as people type and read them."""

import math
import re
from fractions import Fraction

from headrace.errors import RequestError

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))

_UNITS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])i?)?(b?)", re.ASCII)


def parse_size(size: int | str) -> int:
    """Read `8GiB`, `8G`, `8 gb`, `7.5GiB` or a number of bytes.

    Every unit is a power of 1024, as it is on the box of a memory module or a graphics card.
    """
    match = _SIZE.fullmatch(" ".join(str(size).lower().split()))
    nbytes = int(Fraction(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if nbytes < 1:
        raise RequestError(
            f"{str(size)[:40]!r} is not a size; write a positive number with a unit, "
            "such as 8GiB, 7.5G or 500MiB"
        )
    return nbytes


def format_size(nbytes: int, *, round_up: bool = False) -> str:
    """A short form that `parse_size` reads. With `round_up` it never reads as less."""
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if nbytes >= unit:
            decimals = 2 if nbytes < 10 * unit else 1 if nbytes < 100 * unit else 0
            scaled = Fraction(nbytes * 10**decimals, unit)
            digits = math.ceil(scaled) if round_up else round(scaled)
            return f"{digits / 10**decimals:g}{name}"
    return f"{nbytes}B"
