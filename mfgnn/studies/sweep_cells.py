"""The cells of a sweep: what its function returned at each point, and their labelled data set."""

import hashlib
import itertools
import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
import pandas
import xarray
from numpy.typing import ArrayLike

from mfgnn.errors import InputError
from mfgnn.estimate import Estimate
from mfgnn.storage.atomic import encode

Coordinate = str | int | float | bool | None
Point = dict[str, Coordinate]
Axes = dict[str, list[Coordinate]]

STATUS, FAILURE = "cell_status", "cell_failure"
MAX_PADDED_BYTES, OUTLIER_RATIO = 2**31, 100
# The limits of HDF5, and the prefix that netCDF-4 keeps for itself.
MAX_DIMENSIONS = 32
_INVALID_IN_NAME = re.compile(r"[/\x00\ud800-\udfff]|_nc4_non_coord_")
_RELATIVE_TOLERANCE = 1e-12


class Output(NamedTuple):
    """An array of numbers, booleans or strings, and the names of its dimensions."""

    dims: tuple[str, ...]
    values: np.ndarray


class Cell(NamedTuple):
    """The outputs at a point, or the reason why there are none, and the library versions."""

    point: Point
    outputs: dict[str, Output]
    failure: str
    versions: dict[str, str]


class Plan(TypedDict):
    """The content of ``sweep.json``: the axes of the latest call, and what all calls share."""

    format_version: int
    axes: Axes
    settings: dict[str, object]
    key: list[int]


def grid_points(axes: Axes) -> Iterator[Point]:
    """Every combination of values, with the last axis changing fastest."""
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def point_id(point: Point) -> str:
    """A hash of the coordinates that is the same in every process and every release."""
    text = json.dumps({name: canonical(value) for name, value in point.items()}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def canonical(value: Coordinate) -> Coordinate:
    """One representation for 100 and 100.0, and for 0.3 and 0.1 + 0.2."""
    if not isinstance(value, float):
        return value
    rounded = value if value.is_integer() else float(f"{value:.14g}")
    return int(rounded) if rounded.is_integer() else rounded


# From the return value of the function to cells.


def split_outputs(
    returned: object, axes: Collection[str], size: int | None
) -> list[dict[str, Output]]:
    """The outputs of each cell of one call; ``size`` is that of the batch, if there is one."""
    if not isinstance(returned, Mapping):
        raise InputError(
            f"The function returned a {type(returned).__name__}. Return a dict: {{'risk': risk}}."
        )
    cells: list[dict[str, Output]] = [{} for _ in range(size or 1)]
    for name, value in _expand_estimates(returned):
        if name in cells[0]:
            raise InputError(f"Two results are called {name!r}. Rename one.")
        outputs = _split_batch(name, value, size)
        if problem := _storage_problem(name, outputs[0].dims, axes):
            raise InputError(problem)
        for cell, output in zip(cells, outputs, strict=True):
            cell[name] = output
    return cells


def escape(text: str) -> str:
    """The text with backslash escapes for what netCDF cannot hold: NUL and lone surrogates."""
    return encode(text).decode().replace("\0", r"\x00")


def to_storable(array: np.ndarray) -> np.ndarray:
    """The array as netCDF and JSON can hold it: text escaped, at most float64, native order."""
    if array.dtype.kind == "U":
        return np.array([escape(text) for text in array.flat], str).reshape(array.shape)
    is_extended = array.dtype.kind == "f" and array.itemsize > 8
    return array.astype(np.float64 if is_extended else array.dtype.newbyteorder("="), copy=False)


def _expand_estimates(returned: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    for name, value in returned.items():
        if isinstance(value, Estimate):
            yield from ((name, value.value), (f"{name}_stderr", value.stderr))
            if value.history:
                columns = ("step", "value", "stderr", "risk")
                yield from ((f"{name}_history_{x}", getattr(value.history, x)) for x in columns)
        elif value is not None:
            yield name, value


def _split_batch(name: str, value: object, size: int | None) -> list[Output]:
    dims = None
    if isinstance(value, tuple) and len(value) == 2 and _is_names(value[0]):
        dims, value = ((value[0],) if isinstance(value[0], str) else tuple(value[0])), value[1]
    if np.ma.is_masked(value) and np.asarray(value).dtype.kind in "biuf":
        value = np.ma.filled(np.ma.array(value, np.float64), np.nan)
    # A copy, since the function may fill the same buffer again in its next call.
    array = np.array(value)
    if array.dtype.kind not in "biufU":
        raise InputError(
            f"Result {name!r} ({type(value).__name__} of {array.dtype}) cannot be stored. "
            "Return real numbers, booleans, strings or arrays of them."
        )
    array = to_storable(array)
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


def _is_names(names: object) -> bool:
    return isinstance(names, Sequence) and all(isinstance(name, str) for name in names)


def _storage_problem(name: object, dims: tuple[str, ...], axes: Collection[str]) -> str:
    for word in (name, *dims):
        if not isinstance(word, str) or not word.strip(". ") or _INVALID_IN_NAME.search(word):
            return f"netCDF cannot store the name {word!r}. Use plain text with no slash."
        if word in axes or word in (STATUS, FAILURE):
            return f"The sweep itself uses the name {word!r}. Rename that result."
    if len(axes) + len(dims) > MAX_DIMENSIONS:
        return f"With the axes, {name!r} has over {MAX_DIMENSIONS} dimensions. Flatten some."
    return ""


# From cells to a labelled data set.


def fail_incompatible(cells: Sequence[Cell | None]) -> list[Cell | None]:
    """The cells, with those that are incompatible with the others marked as failed."""
    result = list(cells)
    for find in (_layout_conflicts, _size_outliers):
        for position, cell, failure in list(find(result)):
            result[position] = cell._replace(outputs={}, failure=failure)
    return result


def _all_outputs(cells: Sequence[Cell | None]) -> Iterator[tuple[int, Cell, str, Output]]:
    for position, cell in enumerate(cells):
        if cell:
            yield from ((position, cell, *item) for item in cell.outputs.items())


def _layout_conflicts(cells: Sequence[Cell | None]) -> Iterator[tuple[int, Cell, str]]:
    """Results whose type or dimensions differ from the majority (in a tie, the first cell)."""
    layouts: dict[str, Counter] = defaultdict(Counter)
    for _, _, name, (dims, values) in _all_outputs(cells):
        layouts[name][values.dtype.kind == "U", dims] += 1
    majority = {name: counts.most_common(1)[0][0] for name, counts in layouts.items()}
    for position, cell, name, (dims, values) in _all_outputs(cells):
        layout = values.dtype.kind == "U", dims
        # Stored cells may come from a release that checked less.
        if problem := _storage_problem(name, dims, cell.point):
            yield position, cell, problem
        elif layout != majority[name]:
            here, there = _describe_layout(*layout), _describe_layout(*majority[name])
            yield position, cell, f"{name!r} is {here} here, but {there} in other cells."


def _size_outliers(cells: Sequence[Cell | None]) -> Iterator[tuple[int, Cell, str]]:
    """Every cell is padded to the longest array and text, so one outlier could exhaust memory."""

    def extents(name: str, output: Output) -> list[tuple[Hashable, int]]:
        shape = zip(output.dims, output.values.shape, strict=True)
        return [*shape, ((name, "bytes"), output.values.itemsize)]

    lengths: dict[Hashable, list[int]] = defaultdict(list)
    for _, _, name, output in _all_outputs(cells):
        for dim, length in extents(name, output):
            lengths[dim].append(length)
    longest = {dim: max(values) for dim, values in lengths.items()}
    typical = {dim: max(statistics.median_low(values), 1) for dim, values in lengths.items()}
    for position, cell, name, output in _all_outputs(cells):
        own = extents(name, output)
        padded = len(cells) * math.prod(longest[dim] for dim, _ in own)
        if padded > MAX_PADDED_BYTES and any(n > OUTLIER_RATIO * typical[dim] for dim, n in own):
            failure = (
                f"{name!r} is far longer here than in other cells, and padding them would take "
                f"{padded / 2**30:,.0f} GiB. Shorten it, or give this cell a sweep of its own."
            )
            yield position, cell, failure


def _describe_layout(is_text: bool, dims: tuple[str, ...]) -> str:
    return ("text" if is_text else "a number") + (f" for each {', '.join(dims)}" if dims else "")


def to_dataset(axes: Axes, saved: Mapping[str, Cell], plan: Plan) -> xarray.Dataset:
    """Builds the data set on these axes. Missing values are NaN, or an empty string."""
    cells = fail_incompatible([saved.get(point_id(point)) for point in grid_points(axes)])
    shape = tuple(len(values) for values in axes.values())
    columns: dict[str, dict[int, Output]] = {}
    sizes: dict[str, int] = {}
    for position, _, name, output in _all_outputs(cells):
        columns.setdefault(name, {})[position] = output
        for dim, size in zip(output.dims, output.values.shape, strict=True):
            sizes[dim] = max(size, sizes.get(dim, 0))

    coordinates = {name: _axis_index(values) for name, values in axes.items()}
    variables: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}
    for name, column in columns.items():
        dims = next(iter(column.values())).dims
        inner = tuple(sizes[dim] for dim in dims)
        if dims == (name,) and (labels := _common_labels(column, sizes[name])) is not None:
            coordinates[name] = labels
        else:
            values = _pad_and_stack(column, len(cells), inner).reshape(shape + inner)
            label = name
            while label in sizes or (label != name and label in {*axes, *columns, *variables}):
                label += "_value"
            variables[label] = (*axes, *dims), values
    status = ["missing" if not cell else "failed" if cell.failure else "done" for cell in cells]
    failures = [cell.failure if cell else "" for cell in cells]
    for name, texts in ((STATUS, status), (FAILURE, failures)):
        variables[name] = tuple(axes), np.array(texts, dtype=object).reshape(shape)
    attributes = {
        "format_version": plan["format_version"],
        "settings": json.dumps(plan["settings"]),
        "key": json.dumps(plan["key"]),
        "library_versions": json.dumps(_merge_versions(cells)),
    }
    return xarray.Dataset(variables, coordinates, attributes)


class _RoundedIndex(pandas.Index):
    """Float labels with their rounding error removed. The unrounded value also selects them."""

    def get_loc(self, key: ArrayLike) -> int | slice | np.ndarray:
        return super().get_loc(self._snap(key).item())

    def get_indexer(self, target: ArrayLike, *args: object, **options: object) -> np.ndarray:
        return super().get_indexer(self._snap(target), *args, **options)

    def _snap(self, keys: ArrayLike) -> np.ndarray:
        keys, labels = np.asarray(keys), self.to_numpy()
        if keys.dtype.kind != "f" or not len(labels):
            return keys
        scale = np.abs(labels[np.isfinite(labels)]).max(initial=0)
        with np.errstate(invalid="ignore"):
            nearest = labels[np.nan_to_num(np.abs(keys[..., None] - labels)).argmin(axis=-1)]
            allowed = _RELATIVE_TOLERANCE * np.where(nearest == 0, max(scale, 1), np.abs(nearest))
            return np.where(np.abs(keys - nearest) <= allowed, nearest, keys)


def _axis_index(values: Sequence[Coordinate]) -> np.ndarray | pandas.Index:
    labels = _axis_labels(values)
    if labels.dtype.kind != "f" or np.array_equal(labels, np.array(values), equal_nan=True):
        return labels
    # An index type of xarray's own would not align with other data sets, and the constructor of
    # pandas never returns a subclass.
    index = pandas.Index(labels)
    index.__class__ = _RoundedIndex
    return index


def _axis_labels(values: Sequence[Coordinate]) -> np.ndarray:
    """Numbers or booleans if the axis has only those; otherwise text, which netCDF can hold."""
    values = _without_rounding_error(values)
    labels = np.array(values)
    if len({isinstance(value, bool) for value in values}) == 1 and labels.dtype.kind in "biuf":
        return labels
    return np.array([escape(str(value)) for value in values])


def _without_rounding_error(values: Sequence[Coordinate]) -> Sequence[Coordinate]:
    """0.3 for 0.30000000000000004, so that ``sel`` finds it. A value such as 1/3 stays as it is."""
    numbers = np.sort([v for v in values if isinstance(v, float) and math.isfinite(v)])
    steps = np.diff(numbers)
    # The errors of an evenly spaced axis are relative to its ends: its zero may be 5.6e-17.
    is_even = len(steps) > 1 and np.allclose(steps, steps[0], rtol=1e-9, atol=0)
    min_scale = float(np.abs(numbers).max()) if is_even else 0.0

    def rounded(value: Coordinate) -> Coordinate:
        if not isinstance(value, float) or not math.isfinite(value) or value.is_integer():
            return value
        scale = max(abs(value), min_scale)
        short = round(value, 7 - math.floor(math.log10(scale))) + 0.0
        return short if abs(short - value) <= _RELATIVE_TOLERANCE * scale else value

    labels = [rounded(value) for value in values]
    return labels if len(set(labels)) == len(set(values)) else values


def _common_labels(column: Mapping[int, Output], size: int) -> np.ndarray | None:
    """The labels of a dimension, if those of every cell are a prefix of the longest."""
    arrays = [output.values for output in column.values()]
    longest = max(arrays, key=len)
    agree = all(np.array_equal(array, longest[: len(array)]) for array in arrays)
    return longest if agree and len(longest) == size else None


def _pad_and_stack(
    column: Mapping[int, Output], num_cells: int, inner: tuple[int, ...]
) -> np.ndarray:
    arrays = [output.values for output in column.values()]
    dtype = np.result_type(*{array.dtype for array in arrays})
    if dtype.kind == "U":
        stacked = np.full((num_cells, *inner), "", dtype)
    elif len(arrays) == num_cells and all(array.shape == inner for array in arrays):
        return np.array(arrays, np.float32 if dtype == np.float16 else dtype)
    else:
        stacked = np.full((num_cells, *inner), np.nan, np.promote_types(dtype, np.float32))
    for position, array in zip(column, arrays, strict=True):
        stacked[position, ...][tuple(slice(size) for size in array.shape)] = array
    return stacked


def _merge_versions(cells: Sequence[Cell | None]) -> dict[str, str]:
    """The version of each library; several, if the sweep was resumed after an upgrade."""
    used = sorted({item for cell in cells if cell for item in cell.versions.items()})
    return {name: ", ".join(v for other, v in used if other == name) for name, _ in used}
