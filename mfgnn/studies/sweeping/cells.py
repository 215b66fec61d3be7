"""What a sweep's function returned at one point, checked and in a form that can be stored."""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.storage.atomic import encode
from mfgnn.studies.sweeping.grid import FAILURE, STATUS, Point

MAX_PADDED_BYTES, OUTLIER_RATIO = 2**31, 100
# The limits of HDF5, and the prefix that netCDF-4 keeps for itself.
MAX_DIMENSIONS = 32
_NOT_IN_A_NAME = re.compile(r"[/\x00\ud800-\udfff]|_nc4_non_coord_")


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
        if fault := _why_unstorable(name, outputs[0].dims, axes):
            raise InputError(fault)
        for cell, output in zip(cells, outputs, strict=True):
            cell[name] = output
    return cells


def escaped(text: str) -> str:
    """The text with backslash escapes for what netCDF cannot hold: NUL and lone surrogates."""
    return encode(text).decode().replace("\0", r"\x00")


def storable(array: np.ndarray) -> np.ndarray:
    """The array as netCDF and JSON can hold it: text escaped, at most float64, native order."""
    if array.dtype.kind == "U":
        return np.array([escaped(text) for text in array.flat], str).reshape(array.shape)
    is_extended = array.dtype.kind == "f" and array.itemsize > 8
    return array.astype(np.float64 if is_extended else array.dtype.newbyteorder("="), copy=False)


def reconciled(cells: Sequence[Cell | None]) -> list[Cell | None]:
    """The cells, with those that cannot share a data set with the others turned to failures."""
    result = list(cells)
    for find in (_layout_faults, _size_faults):
        for position, cell, failure in list(find(result)):
            result[position] = cell._replace(outputs={}, failure=failure)
    return result


def _outputs(cells: Sequence[Cell | None]) -> Iterator[tuple[int, Cell, str, Output]]:
    for position, cell in enumerate(cells):
        if cell:
            yield from ((position, cell, *item) for item in cell.outputs.items())


def _layout_faults(cells: Sequence[Cell | None]) -> Iterator[tuple[int, Cell, str]]:
    """Each result has the type and dimensions that most cells give it, or the earliest in a tie."""
    layouts: dict[str, Counter] = defaultdict(Counter)
    for _, _, name, (dims, values) in _outputs(cells):
        layouts[name][values.dtype.kind == "U", dims] += 1
    usual = {name: counts.most_common(1)[0][0] for name, counts in layouts.items()}
    for position, cell, name, (dims, values) in _outputs(cells):
        layout = values.dtype.kind == "U", dims
        # Stored cells may come from a release that checked less.
        if fault := _why_unstorable(name, dims, cell.point):
            yield position, cell, fault
        elif layout != usual[name]:
            here, there = _in_words(*layout), _in_words(*usual[name])
            yield position, cell, f"{name!r} is {here} here, but {there} in other cells."


def _size_faults(cells: Sequence[Cell | None]) -> Iterator[tuple[int, Cell, str]]:
    """Every cell is padded to the longest array and text, so one outlier could exhaust memory."""

    def extents(name: str, output: Output) -> list[tuple[Any, int]]:
        shape = zip(output.dims, output.values.shape, strict=True)
        return [*shape, ((name, "bytes"), output.values.itemsize)]

    lengths: dict[Any, list[int]] = defaultdict(list)
    for _, _, name, output in _outputs(cells):
        for dim, length in extents(name, output):
            lengths[dim].append(length)
    longest = {dim: max(values) for dim, values in lengths.items()}
    typical = {dim: max(statistics.median_low(values), 1) for dim, values in lengths.items()}
    for position, cell, name, output in _outputs(cells):
        own = extents(name, output)
        padded = len(cells) * math.prod(longest[dim] for dim, _ in own)
        if padded > MAX_PADDED_BYTES and any(n > OUTLIER_RATIO * typical[dim] for dim, n in own):
            failure = (
                f"{name!r} is far longer here than in other cells, and padding them would take "
                f"{padded / 2**30:,.0f} GiB. Shorten it, or give this cell a sweep of its own."
            )
            yield position, cell, failure


def _why_unstorable(name: Any, dims: tuple[str, ...], axes: Collection[str]) -> str:
    for word in (name, *dims):
        if not isinstance(word, str) or not word.strip(". ") or _NOT_IN_A_NAME.search(word):
            return f"netCDF cannot store the name {word!r}. Use plain text with no slash."
        if word in axes or word in (STATUS, FAILURE):
            return f"The sweep itself uses the name {word!r}. Rename that result."
    if len(axes) + len(dims) > MAX_DIMENSIONS:
        return f"With the axes, {name!r} has over {MAX_DIMENSIONS} dimensions. Flatten some."
    return ""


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
    if np.ma.is_masked(value) and value.dtype.kind in "biuf":
        value = value.astype(np.float64).filled(np.nan)
    # A copy, since the function may fill the same buffer again in its next call.
    array = np.array(value)
    if array.dtype.kind not in "biufU":
        raise InputError(
            f"Result {name!r} ({type(value).__name__} of {array.dtype}) cannot be stored. "
            "Return real numbers, booleans, strings or arrays of them."
        )
    array = storable(array)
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
