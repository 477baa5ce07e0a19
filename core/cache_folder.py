"""The folder for what this user's runs remember: kernel verdicts, measured speeds and weight digests."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """Return `EAGLE3_MLA_CACHE`, else `~/.cache/eagle3-mla` if it exists, else the platform's own place."""
    if chosen := os.environ.get("EAGLE3_MLA_CACHE"):
        return Path(chosen).expanduser()
    in_home = Path("~/.cache/eagle3-mla").expanduser()
    return in_home if os.path.isdir(in_home) else user_cache_path("eagle3-mla")
