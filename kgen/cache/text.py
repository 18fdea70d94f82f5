"""Records as people read them."""

import json
from collections.abc import Mapping
from typing import Any


def config_text(config: str | Mapping[str, Any]) -> str:
    values = json.loads(config) if isinstance(config, str) else config
    return " ".join(f"{name}={value}" for name, value in values.items())


def bucket_text(dtype: str, layout: str, sizes: str) -> str:
    return ", ".join(filter(None, (dtype, layout, sizes)))
