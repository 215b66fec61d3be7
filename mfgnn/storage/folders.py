"""Where the package keeps files of its own."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """The folder for downloads and compiled programs: ``MFGNN_CACHE``, or else the system's."""
    return Path(os.environ.get("MFGNN_CACHE") or platformdirs.user_cache_dir("mfgnn")).expanduser()
