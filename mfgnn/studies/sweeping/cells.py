"""What a sweep's function returned at one point, checked and in a form that can be stored."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.studies.sweeping.grid import FAILURE, STATUS, Point


class Output(NamedTuple):
    """An array of numbers, booleans or strings, and the names of its dimensions."""

    dims: tuple[str, ...]
    values: np.ndarray


class Cell(NamedTuple):
    """The outputs at a point, or the reason why there are none, and the libraries in use."""

    point: Point
    outputs: dict[str, Output]
    failure: str
    versions: dict[str, str]


def outputs_of(returned: Any, axes: Collection[str], size: int | None) -> list[dict[str, Output]]:
    """The outputs of each cell of one call; ``size`` is that of the batch, if there is one."""
    if not isinstance(returned, Mapping):
        raise InputError(
            f"The function returned a {type(returned).__name__}. Return a dict: {{'risk': risk}}."
        )
    cells: list[dict[str, Output]] = [{} for _ in range(size or 1)]
    for name, value in _flattened(returned):
        if name in cells[0]:
            raise InputError(f"Two results are called {name!r}. Rename one.")
        outputs = _split(name, value, size)
        for word in (name, *outputs[0].dims):
            if not isinstance(word, str) or not word.strip(". ") or "/" in word:
                raise InputError(f"netCDF cannot store the name {word!r}. Use text with no slash.")
            if word in axes or word in (STATUS, FAILURE):
                raise InputError(f"The sweep itself uses the name {word!r}. Rename that result.")
        for cell, output in zip(cells, outputs, strict=True):
            cell[name] = output
    return cells


def reconciled(cells: Sequence[Cell | None]) -> list[Cell | None]:
    """The cells, with those that cannot share a data set with earlier ones turned to failures."""
    layouts: dict[str, tuple[bool, tuple[str, ...]]] = {}

    def checked(cell: Cell) -> Cell:
        for name, (dims, values) in cell.outputs.items():
            layout = values.dtype.kind == "U", dims
            if layouts.setdefault(name, layout) != layout:
                here, there = _in_words(*layout), _in_words(*layouts[name])
                failure = f"{name!r} is {here} here, but {there} in an earlier cell."
                return cell._replace(outputs={}, failure=failure)
        return cell

    return [cell and checked(cell) for cell in cells]


def _in_words(is_text: bool, dims: tuple[str, ...]) -> str:
    return ("text" if is_text else "a number") + (f" for each {', '.join(dims)}" if dims else "")


def _flattened(returned: Mapping[str, Any]) -> list[tuple[str, Any]]:
    items: list[tuple[str, Any]] = []
    for name, value in returned.items():
        if isinstance(value, Estimate):
            items += [(name, value.value), (f"{name}_stderr", value.stderr)]
        elif value is not None:
            items.append((name, value))
    return items


def _split(name: str, value: Any, size: int | None) -> list[Output]:
    dims = None
    if isinstance(value, tuple) and len(value) == 2 and _is_names(value[0]):
        dims, value = ((value[0],) if isinstance(value[0], str) else tuple(value[0])), value[1]
    # A copy, since the function may fill the same buffer again in its next call.
    array = np.array(value)
    if array.dtype.kind not in "biufU":
        raise InputError(
            f"Result {name!r} ({type(value).__name__} of {array.dtype}) cannot be stored. "
            "Return real numbers, booleans, strings or arrays of them."
        )
    if size is None or array.ndim == len(dims or ()):
        parts = [array] * (size or 1)
    elif array.shape[:1] == (size,):
        parts = [array[index, ...] for index in range(size)]
    else:
        raise InputError(
            f"Result {name!r} has shape {array.shape}. Its first axis must have one entry for "
            f"each of the {size} keys of the batch."
        )
    rank = parts[0].ndim
    if dims is None:
        dims = tuple(f"{name}_dim_{index}" for index in range(rank))
    if not len(dims) == len(set(dims)) == rank:
        raise InputError(f"Result {name!r} needs {rank} distinct dimension names, not {dims}.")
    return [Output(dims, part) for part in parts]


def _is_names(names: Any) -> bool:
    return isinstance(names, Sequence) and all(isinstance(name, str) for name in names)
