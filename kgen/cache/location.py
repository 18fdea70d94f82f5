"""Where the database lies."""

import os
from pathlib import Path

from platformdirs import user_cache_path

FILE_NAME = "records.db"


def cache_path() -> Path:
    """`KGEN_CACHE`, which names the file or a folder for it, and otherwise the user's cache folder."""
    setting = os.environ.get("KGEN_CACHE")
    if not setting:
        return user_cache_path("kgen") / FILE_NAME
    path = Path(os.path.expanduser(setting)).absolute()
    return path / FILE_NAME if setting.endswith(os.sep) or os.path.isdir(path) else path
