"""Resumable parameter sweeps: a function is called on a grid, and every result is saved."""

import inspect
import math
import os
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray

from mfgnn.arguments import choose, count, random_key
from mfgnn.errors import InputError, warn
from mfgnn.progress import Progress
from mfgnn.report.tables import one_line
from mfgnn.storage.settings import library_versions
from mfgnn.studies.sweep_cells import (
    FAILURE,
    STATUS,
    Axes,
    Cell,
    Coordinate,
    Point,
    canonical,
    fail_incompatible,
    grid_points,
    point_id,
    split_outputs,
    to_dataset,
)
from mfgnn.studies.sweep_folder import SweepFolder

# Each cell is a file, and every call lists the whole grid.
MAX_CELLS = 1_000_000
MAX_FAILURE_LENGTH = 500
_RESERVED_NAMES = ("key", "shared_key", STATUS, FAILURE)


def sweep(
    fn: Callable[..., Mapping[str, object]],
    axes: Mapping[str, Collection[object]],
    *,
    out: str | os.PathLike,
    key: jax.Array | None = None,
    settings: Mapping[str, object] | None = None,
    batch: str | None = None,
    batch_size: int | None = None,
    share: tuple[int, int] | None = None,
    retry_failed: bool = False,
    progress: bool = True,
) -> xarray.Dataset:
    """Calls ``fn(key=..., **coordinates)`` at every point of a grid, and collects the results.

    A *cell* is the result at one point. Each is saved as soon as it is done, and a later call
    computes only the missing ones. A cell's random key depends only on ``key`` and its
    coordinates, so axes can be extended or reordered. If ``fn`` raises an exception, the cell is
    recorded as failed and the sweep continues.

    Args:
        fn: Returns a dict of numbers, strings, arrays and `Estimate` objects, each of which adds
            a variable ``NAME_stderr``. ``("step", array)`` names an array's dimensions. The
            function need not take ``key``, nor an axis called ``seed``.
        axes: The values of each axis: strings, numbers, booleans or None.
        out: The folder of the sweep. The data set is written there as ``results.nc``.
        key: The JAX key that the coordinates are folded into; by default ``jax.random.key(0)``.
            Another key gives an independent repetition of the whole sweep.
        settings: Whatever else the results depend on, as JSON data. It is saved with them, and
            resuming with other settings is an error.
        batch: An axis, usually ``"seed"``, whose missing values ``fn`` gets in one call, to
            ``vmap`` over. ``key`` and that coordinate are then arrays, and each result has that
            axis first, or is the same for all. If ``fn`` takes ``shared_key``, it gets a key that
            does not depend on this axis, for work that the batch has in common.
        batch_size: The maximum number of values in one call; by default, all of them.
        share: ``(index, count)``, to compute only one of ``count`` shards of the grid, numbered
            from 0. The jobs may use one folder at the same time.
        retry_failed: Whether to compute the failed cells again, with an ``fn`` that may have been
            edited since.
        progress: Whether to show progress on stderr.

    Returns:
        An ``xarray.Dataset`` with a variable for each result, NaN where there is none.
        ``cell_status`` is ``"done"``, ``"failed"`` or ``"missing"``, and ``cell_failure`` has the
        error messages.

    Raises:
        ValueError: If ``out`` holds a sweep with other axis names, settings or key, or with
            cells from before an edit of ``fn``.

    Warns:
        UserWarning: If any cell has failed.

    Examples:
        >>> def measure(key, n, seed):
        ...     return {"mean": jax.random.normal(key, (n,)).mean()}
        >>> axes = {"n": [10, 100], "seed": range(3)}
        >>> results = mf.sweep(measure, axes, out="means", progress=False)
        >>> results["mean"].dims, results["mean"].shape
        (('n', 'seed'), (2, 3))
        >>> mf.open_sweep("means").identical(results)
        True
    """
    checked, base = _check_axes(axes), jax.random.key(0) if key is None else random_key(key)
    if base.dtype == np.uint32:
        base = jax.random.wrap_key_data(base)
    if batch is not None:
        batch = choose("axis to batch", batch, checked)
    if batch_size is not None:
        if batch is None:
            raise InputError("batch_size needs an axis to batch over. Add batch='seed'.")
        batch_size = count("batch_size", batch_size)
    if not isinstance(settings, Mapping | None):
        raise InputError(f"settings must be a dict, not {settings!r}.")
    call = _make_caller(fn, checked, base, batch)
    work = _batches(checked, batch, batch_size)
    if share is not None:
        work = _shard(work, share)

    folder = SweepFolder(out)
    folder.initialize(checked, settings or {}, jax.random.key_data(base).tolist())
    folder.check_function(fn, accept_edits=retry_failed)
    saved = folder.cells()
    known = fail_incompatible([saved.get(point_id(p)) for p in grid_points(checked)])
    finished = {point_id(c.point) for c in known if c and not (retry_failed and c.failure)}
    missing = [[p for p in points if point_id(p) not in finished] for points in work]
    total = sum(map(len, work))
    done = total - sum(map(len, missing))
    show = progress and done < total
    with Progress(folder.path.name, total, enabled=show, completed=done) as bar:
        traceback_shown = False
        for points in filter(None, missing):
            where = ", ".join(f"{name}={x!r}" for name, x in _without(points[0], batch).items())
            bar.update(done, detail=where)
            try:
                outputs, failure = call(points), ""
            except Exception as error:
                outputs = [{} for _ in points]
                failure = one_line(f"{type(error).__name__}: {error}")[:MAX_FAILURE_LENGTH]
                bar.note(
                    f"Failed at {where}: {failure if traceback_shown else traceback.format_exc()}"
                )
                traceback_shown = True
            versions = library_versions()
            folder.save(
                [Cell(*pair, failure, versions) for pair in zip(points, outputs, strict=True)]
            )
            done += len(points)
            bar.update(done)
    return _finish(folder, checked)


def open_sweep(folder: str | os.PathLike) -> xarray.Dataset:
    """Reads the results that a sweep has saved so far, without computing or writing anything.

    Args:
        folder: The ``out`` folder of `sweep`. The sweep may still be running.

    Returns:
        An ``xarray.Dataset`` as from `sweep`. Its axes cover every cell in the folder, including
        those of earlier calls with other values.

    Raises:
        ValueError: If the folder holds no sweep.
    """
    files = SweepFolder(folder)
    plan, cells = files.plan(), files.cells()
    return to_dataset(_extend_axes(plan["axes"], [c.point for c in cells.values()]), cells, plan)


def _without(point: Point, axis: str | None) -> Point:
    return {name: value for name, value in point.items() if name != axis}


def _make_caller(fn: Callable, axes: Axes, base: jax.Array, batch: str | None) -> Callable:
    """Checks the signature of ``fn``, and returns a function from points to their outputs."""
    if not callable(fn):
        raise InputError(f"The first argument must be a function, not {fn!r}.")
    signature = inspect.signature(fn)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    omitted = set() if takes_all else {"key", "seed"} - signature.parameters.keys()
    names = [name for name in ("key", *axes) if name not in omitted]
    if batch is not None and "shared_key" in signature.parameters:
        names.append("shared_key")
    try:
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise InputError(
            f"The function must take exactly the arguments {', '.join(names)}: {error}."
        ) from None
    if "seed" in axes and "seed" in omitted and "key" in omitted:
        raise InputError("The function takes neither key nor seed, so seeds would not differ.")

    def call(points: list[Point]) -> list:
        keys = [_point_key(base, point) for point in points]
        arguments: dict[str, object] = {**points[0], "key": keys[0]}
        if batch is not None:
            arguments["key"] = jnp.stack(keys)
            arguments[batch] = np.array([point[batch] for point in points])
            arguments["shared_key"] = _point_key(base, _without(points[0], batch))
        returned = fn(**{name: arguments[name] for name in names})
        return split_outputs(returned, axes, None if batch is None else len(points))

    return call


def _finish(folder: SweepFolder, axes: Axes) -> xarray.Dataset:
    """Builds the data set, writes ``results.nc`` if no cell is missing, and warns of failures."""
    plan, cells = folder.plan(), folder.cells()
    results = to_dataset(axes, cells, plan)
    status = results[STATUS].values
    # Only a job that sees every cell writes, so a slow job cannot overwrite newer results.
    if not (status == "missing").any():
        all_axes = _extend_axes(axes, [cell.point for cell in cells.values()])
        everything = results if all_axes == axes else to_dataset(all_axes, cells, plan)
        folder.write_results(everything)
    if (reasons := results[FAILURE].values[status == "failed"]).size:
        warn(
            f"{reasons.size} of {status.size} cells in {folder.path} failed; retry_failed=True "
            f"runs them again. The first reason: {reasons[0]}"
        )
    return results


# The grid and its random keys.


def _check_axes(axes: Mapping[str, Collection[object]]) -> Axes:
    """The axes as lists of distinct Python values."""
    if not isinstance(axes, Mapping) or not axes:
        raise InputError("axes must map at least one name to its values: {'alpha': [1, 10]}.")
    for name, values in axes.items():
        if not isinstance(name, str) or not name.isidentifier() or name in _RESERVED_NAMES:
            raise InputError(
                f"An axis cannot be called {name!r}. "
                f"Use a Python name other than {', '.join(_RESERVED_NAMES)}."
            )
        listed = isinstance(values, Collection) and getattr(values, "ndim", 1) == 1
        if not listed or isinstance(values, str | bytes) or len(values) == 0:
            raise InputError(f"Axis {name!r} needs a list of one or more values, not {values!r}.")
    size = math.prod(len(values) for values in axes.values())
    if size > MAX_CELLS:
        raise InputError(f"A sweep has at most {MAX_CELLS:,} cells, not {size:,}. Shorten an axis.")
    checked = {name: [_check_coordinate(name, v) for v in values] for name, values in axes.items()}
    for name, values in checked.items():
        seen: set[str] = set()
        for value in values:
            # Compared as text, since 1 and "1" would have the same label.
            text = str(canonical(value))
            if text in seen:
                raise InputError(f"Axis {name!r} has the value {value!r} twice. Remove one.")
            seen.add(text)
    return checked


def _check_coordinate(name: str, value: object) -> Coordinate:
    if isinstance(value, np.generic | jax.Array) and value.ndim == 0:
        scalar = np.asarray(value)[()]
        # Converted through its decimal digits, so that 0.1 in float32 is the coordinate 0.1.
        value = float(str(scalar)) if scalar.dtype.kind == "f" else scalar.item()
    if not isinstance(value, Coordinate) or value != value:
        raise InputError(
            f"Axis {name!r} holds {value!r}. Use strings, numbers, booleans or None, "
            "and build other objects from them inside the function."
        )
    return value


def _extend_axes(axes: Axes, others: Collection[Point]) -> Axes:
    """The axes, extended by the values that only the other points have."""
    extended = {}
    for name, values in axes.items():
        known = {repr(canonical(value)) for value in values}
        found = {repr(canonical(point[name])): point[name] for point in others}
        extended[name] = merged = values + [found[text] for text in sorted(found.keys() - known)]
        if len(merged) > len(values) and all(type(value) in (int, float) for value in merged):
            merged.sort()
    return extended


def _batches(axes: Axes, batch: str | None, batch_size: int | None) -> list[list[Point]]:
    """The points that are computed together, regardless of which are already done."""
    if batch is None:
        return [[point] for point in grid_points(axes)]
    values, size = axes[batch], batch_size or len(axes[batch])
    return [
        [{**point, batch: value} for value in values[start : start + size]]
        for point in grid_points({name: axes[name] for name in axes if name != batch})
        for start in range(0, len(values), size)
    ]


def _shard(work: Sequence[list[Point]], share: tuple[int, int]) -> list[list[Point]]:
    """The batches of one job. Round-robin in hash order spreads the expensive ones evenly."""
    if np.shape(share) != (2,):
        raise InputError(f"share must be (index, count), such as (0, 4), not {share!r}.")
    index, num_jobs = count("share[0]", share[0], least=0), count("share[1]", share[1])
    if index >= num_jobs:
        raise InputError(f"share[0] must be from 0 to {num_jobs - 1}, not {index}.")
    shuffled = sorted(range(len(work)), key=lambda position: point_id(work[position][0]))
    return [work[position] for position in sorted(shuffled[index::num_jobs])]


def _point_key(base: jax.Array, point: Point) -> jax.Array:
    """The key of a point: 64 bits of its hash, folded into the base key."""
    digits = point_id(point)
    high, low = np.uint32(int(digits[:8], 16)), np.uint32(int(digits[8:16], 16))
    return jax.random.fold_in(jax.random.fold_in(base, high), low)
