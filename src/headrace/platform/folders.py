"""Where Headrace keeps files of its own."""

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """For what is safe to lose. It may not exist yet."""
    return platformdirs.user_cache_path("headrace", appauthor=False)
