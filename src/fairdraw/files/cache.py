"""Where fairdraw keeps what it can make again."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str, create: bool = True) -> Path:
    """A subfolder of `$FAIRDRAW_CACHE`, or else of the user's cache folder."""
    folder = Path(os.environ.get("FAIRDRAW_CACHE") or user_cache_path("fairdraw"), name)
    if create:
        folder.mkdir(parents=True, exist_ok=True)
    return folder
