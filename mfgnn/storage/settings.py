"""Settings and summaries as JSON, readable after a later release adds fields."""

import dataclasses
import functools
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from mfgnn import __version__
from mfgnn.errors import InputError
from mfgnn.storage.atomic import write_text

Settings = TypeVar("Settings")
_IN_PARENTHESES = r"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)"
_LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "optax", "xarray")

_installed_version = functools.cache(importlib.metadata.version)


def from_stored(kind: type[Settings], stored: Mapping[str, Any]) -> Settings:
    """Builds a dataclass from stored fields. A field that the file lacks takes its default.

    A new field therefore needs a default that gives the behaviour of files without it.
    """
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    if unknown := sorted(stored.keys() - fields.keys()):
        raise InputError(
            f"The stored {kind.__name__} has the setting {unknown[0]!r}, which this mfgnn does "
            "not know. Upgrade mfgnn."
        )
    for name, field in fields.items():
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and name not in stored:
            raise InputError(f"The stored {kind.__name__} is damaged: it has no {name!r}.")
    return kind(**stored)


def describe(value: Any) -> str:
    """A name for an integrator, prior, loss or model that is the same in another process."""
    text = repr(value)
    return type(value).__qualname__ if " at 0x" in text else text


def is_described(value: Any, description: str) -> bool:
    """Whether ``description`` is `describe` of this value, ignoring fields at their default."""
    classes = [type(value)] if dataclasses.is_dataclass(value) else []
    return without_defaults(description, classes) == without_defaults(describe(value), classes)


def defaults(kind: Any) -> dict[str, Any]:
    """The fields of a dataclass that have a default."""
    fields = dataclasses.fields(kind)
    return {each.name: each.default for each in fields if each.default is not dataclasses.MISSING}


def without_defaults(text: str, classes: Sequence[type]) -> str:
    """The text, with each repr of these dataclasses reduced to the fields not at their default."""
    named = {kind.__name__: kind for kind in classes}

    def strip_defaults(call: re.Match) -> str:
        fields = without_defaults(call[2], classes)
        for name, default in defaults(named[call[1]]).items():
            item = re.escape(f"{name}={without_defaults(repr(default), classes)}")
            fields = re.sub(rf"(^|, ){item}(?=, |$)", "", fields)
        return f"{call[1]}({fields.removeprefix(', ')})"

    return (
        re.sub(rf"\b({'|'.join(named)}){_IN_PARENTHESES}", strip_defaults, text) if named else text
    )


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
    """Writes `summary_json` atomically."""
    write_text(path, summary_json(summary), overwrite=overwrite)


def summary_json(summary: Mapping[str, Any]) -> str:
    """JSON that any parser accepts: NaN and infinities become ``null``."""
    text = json.dumps(dict(summary), default=to_builtin)
    strict = json.loads(text, parse_constant=lambda _: None)
    return json.dumps(strict, indent=2, ensure_ascii=False) + "\n"


def library_versions() -> dict[str, str]:
    """The versions of mfgnn, Python and the numerical libraries, none of which is imported."""
    versions = {name: _installed_version(name) for name in _LIBRARIES}
    return {"mfgnn": __version__, "python": platform.python_version(), **versions}
