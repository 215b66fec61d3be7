"""From saved cells to one labelled data set."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas
import xarray

from mfgnn.studies.sweeping.cells import Cell, Output, escaped, reconciled
from mfgnn.studies.sweeping.grid import FAILURE, STATUS, Axes, Coordinate, identity, points

_ROUNDING = 1e-12


def assemble(axes: Axes, saved: Mapping[str, Cell], plan: Mapping[str, Any]) -> xarray.Dataset:
    """The data set on these axes. What is missing is NaN, or an empty string."""
    cells = reconciled([saved.get(identity(point)) for point in points(axes)])
    shape = tuple(len(values) for values in axes.values())
    columns: dict[str, dict[int, Output]] = {}
    sizes: dict[str, int] = {}
    for position, cell in enumerate(cells):
        for name, output in cell.outputs.items() if cell else ():
            columns.setdefault(name, {})[position] = output
            for dim, size in zip(output.dims, output.values.shape, strict=True):
                sizes[dim] = max(size, sizes.get(dim, 0))

    coordinates = {name: _index(values) for name, values in axes.items()}
    variables: dict[str, Any] = {}
    for name, column in columns.items():
        dims = next(iter(column.values())).dims
        inner = tuple(sizes[dim] for dim in dims)
        if dims == (name,) and (labels := _common_labels(column, sizes[name])) is not None:
            coordinates[name] = labels
        else:
            values = _stacked(column, len(cells), inner).reshape(shape + inner)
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
        "library_versions": json.dumps(_versions(cells)),
    }
    return xarray.Dataset(variables, coordinates, attributes)


class _RoundedIndex(pandas.Index):
    """Labels without their rounding error. A value that has it selects the same cell."""

    def get_loc(self, key: Any) -> Any:
        return super().get_loc(self._snapped(key).item())

    def get_indexer(self, target: Any, *args: Any, **options: Any) -> Any:
        return super().get_indexer(self._snapped(target), *args, **options)

    def _snapped(self, keys: Any) -> np.ndarray:
        keys, labels = np.asarray(keys), self.to_numpy()
        if keys.dtype.kind != "f" or not len(labels):
            return keys
        scale = np.abs(labels[np.isfinite(labels)]).max(initial=0)
        with np.errstate(invalid="ignore"):
            nearest = labels[np.nan_to_num(np.abs(keys[..., None] - labels)).argmin(axis=-1)]
            allowed = _ROUNDING * np.where(nearest == 0, max(scale, 1), np.abs(nearest))
            return np.where(np.abs(keys - nearest) <= allowed, nearest, keys)


def _index(values: Sequence[Coordinate]) -> Any:
    labels = _labels(values)
    if labels.dtype.kind != "f" or np.array_equal(labels, np.array(values), equal_nan=True):
        return labels
    # An index type of xarray's own would not align with other data sets, and the constructor of
    # pandas never returns a subclass.
    index = pandas.Index(labels)
    index.__class__ = _RoundedIndex
    return index


def _labels(values: Sequence[Coordinate]) -> np.ndarray:
    """Numbers or booleans if the axis has only those; otherwise text, which netCDF can hold."""
    values = _without_rounding_error(values)
    labels = np.array(values)
    if len({isinstance(value, bool) for value in values}) == 1 and labels.dtype.kind in "biuf":
        return labels
    return np.array([escaped(str(value)) for value in values])


def _without_rounding_error(values: Sequence[Coordinate]) -> Sequence[Coordinate]:
    """0.3 for 0.30000000000000004, so that ``sel`` finds it. A value such as 1/3 stays as it is."""
    numbers = np.sort([v for v in values if isinstance(v, float) and math.isfinite(v)])
    steps = np.diff(numbers)
    # The errors of an evenly spaced axis are relative to its ends: its zero may be 5.6e-17.
    is_even = len(steps) > 1 and np.allclose(steps, steps[0], rtol=1e-9, atol=0)
    least_scale = float(np.abs(numbers).max()) if is_even else 0.0

    def rounded(value: Coordinate) -> Coordinate:
        if not isinstance(value, float) or not math.isfinite(value) or value.is_integer():
            return value
        scale = max(abs(value), least_scale)
        short = round(value, 7 - math.floor(math.log10(scale))) + 0.0
        return short if abs(short - value) <= _ROUNDING * scale else value

    labels = [rounded(value) for value in values]
    return labels if len(set(labels)) == len(set(values)) else values


def _common_labels(column: Mapping[int, Output], size: int) -> np.ndarray | None:
    """The labels of a dimension, if every cell has the same ones as far as it goes."""
    arrays = [output.values for output in column.values()]
    longest = max(arrays, key=len)
    agree = all(np.array_equal(array, longest[: len(array)]) for array in arrays)
    return longest if agree and len(longest) == size else None


def _stacked(column: Mapping[int, Output], num_cells: int, inner: tuple[int, ...]) -> np.ndarray:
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


def _versions(cells: Sequence[Cell | None]) -> dict[str, str]:
    """The version of each library; several, if the sweep was resumed after an upgrade."""
    used = sorted({item for cell in cells if cell for item in cell.versions.items()})
    return {name: ", ".join(v for other, v in used if other == name) for name, _ in used}
