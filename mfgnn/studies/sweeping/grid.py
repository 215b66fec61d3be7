"""The axes of a sweep, and the identity and random key of each point on them."""

import hashlib
import itertools
import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mfgnn.errors import InputError

Coordinate = str | int | float | bool | None
Point = dict[str, Coordinate]
Axes = dict[str, list[Coordinate]]

MAX_CELLS = 1_000_000
STATUS, FAILURE = "cell_status", "cell_failure"
RESERVED = ("key", "shared_key", STATUS, FAILURE)


def checked_axes(axes: Mapping[str, Collection[Any]]) -> Axes:
    """The axes as lists of distinct Python values."""
    if not isinstance(axes, Mapping) or not axes:
        raise InputError("axes must map at least one name to its values: {'alpha': [1, 10]}.")
    for name, values in axes.items():
        if not isinstance(name, str) or not name.isidentifier() or name in RESERVED:
            raise InputError(
                f"An axis cannot be called {name!r}. "
                f"Use a Python name other than {', '.join(RESERVED)}."
            )
        listed = isinstance(values, Collection) and getattr(values, "ndim", 1) == 1
        if not listed or isinstance(values, str | bytes) or len(values) == 0:
            raise InputError(f"Axis {name!r} needs a list of one or more values, not {values!r}.")
    size = math.prod(len(values) for values in axes.values())
    if size > MAX_CELLS:
        raise InputError(f"A sweep has at most {MAX_CELLS:,} cells, not {size:,}. Shorten an axis.")
    checked = {name: [_coordinate(name, v) for v in values] for name, values in axes.items()}
    for name, values in checked.items():
        seen: set[str] = set()
        for value in values:
            # By its text, since 1 and "1" could not be told apart as labels.
            text = str(_canonical(value))
            if text in seen:
                raise InputError(f"Axis {name!r} has the value {value!r} twice. Remove one.")
            seen.add(text)
    return checked


def points(axes: Axes) -> Iterator[Point]:
    """Every combination of values, with the last axis changing fastest."""
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def identity(point: Point) -> str:
    """A hash of the coordinates that is the same in every process and every release."""
    text = json.dumps({name: _canonical(value) for name, value in point.items()}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def describe(point: Point) -> str:
    """The coordinates as a user would type them."""
    return ", ".join(f"{name}={value!r}" for name, value in point.items())


def covering(axes: Axes, others: Collection[Point]) -> Axes:
    """The axes, extended by the values that only the other points have."""
    extended = {}
    for name, values in axes.items():
        known = {repr(_canonical(value)) for value in values}
        found = {repr(_canonical(point[name])): point[name] for point in others}
        merged: list[Any] = values + [found[text] for text in sorted(found.keys() - known)]
        numeric = all(type(value) in (int, float) for value in merged)
        extended[name] = sorted(merged) if numeric and len(merged) > len(values) else merged
    return extended


def base_key(key: Any) -> jax.Array:
    """The key that the coordinates are folded into."""
    if key is None:
        return jax.random.key(0)
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    typed = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed or key.shape:
        raise InputError(f"key must be one JAX key, such as jax.random.key(0), not {key!r}.")
    return key


def key_at(base: jax.Array, point: Point) -> jax.Array:
    """The key of a point: 64 bits of its identity, folded into the base key."""
    digits = identity(point)
    return _fold_twice(base, np.uint32(int(digits[:8], 16)), np.uint32(int(digits[8:16], 16)))


def batches(axes: Axes, batch: str | None, batch_size: int | None) -> list[list[Point]]:
    """The points that are computed together, which never depends on what is done already."""
    if batch is None:
        return [[point] for point in points(axes)]
    values, size = axes[batch], batch_size or len(axes[batch])
    return [
        [{**point, batch: value} for value in values[start : start + size]]
        for point in points({name: axes[name] for name in axes if name != batch})
        for start in range(0, len(values), size)
    ]


def dealt(work: Sequence[list[Point]], index: int, num_jobs: int) -> list[list[Point]]:
    """The batches of one job. They are dealt in hash order, which spreads the costly ones."""
    shuffled = sorted(range(len(work)), key=lambda position: identity(work[position][0]))
    return [work[position] for position in sorted(shuffled[index::num_jobs])]


@jax.jit
def _fold_twice(key: jax.Array, high: np.uint32, low: np.uint32) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, high), low)


def _coordinate(name: str, value: Any) -> Coordinate:
    if isinstance(value, np.generic | jax.Array) and value.ndim == 0:
        scalar = np.asarray(value)[()]
        # Through its digits, so that 0.1 in float32 is the coordinate 0.1.
        value = float(str(scalar)) if scalar.dtype.kind == "f" else scalar.item()
    if not isinstance(value, Coordinate) or value != value:
        raise InputError(
            f"Axis {name!r} holds {value!r}. Use strings, numbers, booleans or None, "
            "and build other objects from them inside the function."
        )
    return value


def _canonical(value: Coordinate) -> Coordinate:
    """One spelling for 100 and 100.0, and for 0.3 and 0.1 + 0.2."""
    if not isinstance(value, float):
        return value
    rounded = value if value.is_integer() else float(f"{value:.14g}")
    return int(rounded) if rounded.is_integer() else rounded
