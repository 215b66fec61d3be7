"""Compares the settings of a sweep with the stored ones, field by field.

Settings often hold a model, a prior or a learner, as its ``repr`` or ``dataclasses.asdict``. Both
change when a later release adds an option, which is no difference while it has its default.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from mfgnn.dynamics.integrators.base import Integrator
from mfgnn.graphs.generators import CorePeriphery, ErdosRenyi, StochasticBlockModel
from mfgnn.learners.base import Learner
from mfgnn.model.losses import Loss
from mfgnn.model.networks import Network
from mfgnn.model.priors import Prior
from mfgnn.storage.settings import defaults, without_defaults

_BASES = Network, Prior, Loss, Integrator, Learner, CorePeriphery, ErdosRenyi, StochasticBlockModel
_NOT_SET: Any = object()


def differences(
    saved: Mapping[str, Any], wanted: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    """Each difference between two dicts of JSON data, in words."""
    for name in {**saved, **wanted}:
        old, new = saved.get(name, _NOT_SET), wanted.get(name, _NOT_SET)
        if old is _NOT_SET and _has_default(wanted, name):
            continue
        if all(value is _NOT_SET or isinstance(value, dict) for value in (old, new)):
            yield from differences(saved.get(name, {}), wanted.get(name, {}), f"{prefix}{name}.")
        elif not _same(old, new):
            before, now = ("not set" if value is _NOT_SET else repr(value) for value in (old, new))
            yield f"{prefix}{name} was {before} and is now {now}"


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return not any(differences(old, new))
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    # Equal values cover 100 against 100.0, and equal text covers NaN.
    if old == new or repr(old) == repr(new):
        return True
    is_text = isinstance(old, str) and isinstance(new, str)
    classes = list(_classes())
    return is_text and without_defaults(old, classes) == without_defaults(new, classes)


def _classes(bases: Any = _BASES) -> Iterator[Any]:
    for base in bases:
        if dataclasses.is_dataclass(base):
            yield base
        yield from _classes(base.__subclasses__())


def _has_default(values: Mapping[str, Any], name: str) -> bool:
    """Whether these are the fields of a known class, and this one has its default."""
    return any(
        {field.name for field in dataclasses.fields(kind)} == values.keys()
        and name in defaults(kind)
        and values[name] == json.loads(json.dumps(defaults(kind)[name], default=repr))
        for kind in _classes()
    )
