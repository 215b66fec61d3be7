"""Dataclasses as stored settings, which stay readable when a later release adds fields."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from mfgnn.errors import InputError

Settings = TypeVar("Settings")


def from_stored(kind: type[Settings], stored: Mapping[str, Any]) -> Settings:
    """The dataclass with these fields. One that the file lacks takes its default.

    So a new field needs a default that gives the behaviour from before it existed.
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
