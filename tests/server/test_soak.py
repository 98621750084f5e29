"""A short soak. `scripts/soak.sh` runs a long one."""

from support.soak import soak


def test_a_soak_has_no_hang_no_500_and_no_leak(tmp_path):
    soak(tmp_path, requests=300, seed=0)
