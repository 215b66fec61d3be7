"""Settings and summaries as JSON."""

import json
import os
from collections.abc import Mapping
from typing import Any

from mfgnn.errors import InputError
from mfgnn.storage.atomic import write_text


def to_builtin(value: Any) -> Any:
    """An array, an array scalar, a range or a path as JSON data: ``default=`` of ``json.dumps``."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise InputError(
        f"A {type(value).__name__} cannot be stored as JSON. Use numbers, strings, lists and dicts."
    )


def write_summary(
    path: str | os.PathLike, summary: Mapping[str, Any], *, overwrite: bool = False
) -> None:
    """Write JSON that any parser accepts: NaN and infinities become ``null``."""
    strict = json.loads(
        json.dumps(dict(summary), default=to_builtin),
        parse_constant=lambda _: None,
    )
    write_text(path, json.dumps(strict, indent=2, ensure_ascii=False) + "\n", overwrite=overwrite)
