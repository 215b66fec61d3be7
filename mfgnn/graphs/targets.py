"""Encodes raw labels as the numerical targets of a loss.

A missing raw label is NaN among numbers, and None among strings and booleans.
"""

import collections
import dataclasses
import sys
import unicodedata
from collections.abc import Iterable, Sequence, Sized

import numpy as np
from numpy.typing import ArrayLike

from mfgnn.errors import InputError, warn
from mfgnn.graphs.schema import Schema, Symbol, format_values

Labels = ArrayLike | Sequence[Symbol | Sequence[float | None] | None]
"""A raw class, a real target or a row of real targets for each example."""
# Up to this many different whole numbers are classes, however they are spread.
FEW_CLASSES = 10
# How spreadsheets, R and databases write a missing value. "Na" is sodium.
_MISSING_VALUES = ("", "NA", "N/A", "n/a", "#N/A", "NULL")


def first_non_finite(values: np.ndarray) -> tuple[int, ...]:
    """The index of the first value that is not finite in float32, or () if there is none."""
    largest = np.finfo(np.float32).max
    if not values.size or -largest <= values.min() <= values.max() <= largest:
        return ()
    return tuple(np.argwhere(~(np.abs(values) <= largest))[0].tolist())


def as_symbols(values: np.ndarray, what: str) -> np.ndarray:
    """A copy of ``values`` as strings, as integers if all are integral, or else as floats."""
    try:
        array = np.array(values.tolist()) if values.dtype.kind == "O" else values
    except ValueError:
        raise InputError(f"{what} must be single numbers or strings, not lists of them.") from None
    if array.dtype.kind in "US":
        # NumPy would turn a missing value among strings into the class "nan".
        kinds = set(map(type, np.asarray(values, object).flat))
        if all(issubclass(kind, str | bytes) for kind in kinds):
            return array.astype(str)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} must be all numbers or all strings, with none missing.")
    if array.dtype.kind == "f":
        if bad := first_non_finite(array.ravel()):
            raise InputError(f"{what} must be finite, but entry {bad[0]} is {array.flat[bad[0]]}.")
        if np.any(array != np.rint(array)) or np.any(np.abs(array) > 2.0**53):
            return array.astype(np.float64)
    return array.astype(np.int64)


def index_in(values: np.ndarray, known: tuple[Symbol, ...]) -> np.ndarray:
    """The index of each value in ``known``, or −1."""
    distinct, inverse = np.unique(values, return_inverse=True)
    index = {value: position for position, value in enumerate(known)}
    # One word turns a whole column of numbers into text, in training or in the new data.
    as_text = {str(value): position for value, position in index.items()}
    found = [index.get(value, as_text.get(str(value), -1)) for value in distinct.tolist()]
    return np.array(found, dtype=int)[inverse]


def warn_if_misspelt(distinct: Iterable[Symbol], what: str) -> None:
    """Warns of likely typos and missing values. Nothing is merged: "Co" and "CO" may differ."""
    names = [name for name in distinct if isinstance(name, str)]
    spellings = collections.defaultdict(list)
    for name in names:
        words = unicodedata.normalize("NFKC", name).casefold().split()
        spellings["".join(words).removesuffix(".")].append(name)
    if similar := [name for group in spellings.values() if len(group) > 1 for name in group]:
        warn(
            f"The {what} {format_values(similar)} differ only in letter case, spaces, a final "
            f"period or Unicode form, and count as different {what}. Where they mean the same, "
            "spell them the same."
        )
    if missing := [name for name in names if name.strip() in _MISSING_VALUES]:
        warn(
            f"The {what} {format_values(missing)} look like missing values, and count as {what} of "
            "their own. If they are missing, fill them in or leave them out."
        )


def is_missing(values: np.ndarray) -> np.ndarray:
    """Whether each entry is NaN, None, masked or pandas' NA."""
    if values.dtype.kind != "O":
        return np.isnan(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
    # If pandas has not been imported, nothing can be its NA.
    markers = {id(None), id(np.ma.masked), id(getattr(sys.modules.get("pandas"), "NA", None))}
    found = [
        id(value) in markers or (isinstance(value, float | np.floating) and value != value)
        for value in values.flat
    ]
    return np.array(found, bool).reshape(values.shape)


def known_labels(raw: np.ndarray) -> np.ndarray:
    """The raw labels that are not missing, as a vector of booleans, integers, floats or strings."""
    return _as_labels(raw[~is_missing(raw)], "The labels")


def _as_labels(values: np.ndarray, what: str) -> np.ndarray:
    are_booleans = values.dtype.kind == "b" or (
        values.dtype.kind == "O" and all(isinstance(each, bool | np.bool) for each in values.flat)
    )
    return values.astype(bool) if are_booleans else as_symbols(values, what)


def check_targets(values: Labels, size: int, source: str, example: str) -> np.ndarray:
    """One checked raw label, or one row of at least two real targets, per example."""
    what = f"{source}: the labels"
    given = _as_array(values, what)
    if given.shape[:1] != (size,) or not given.size or (given.ndim > 2 and given.size > size):
        raise InputError(
            f"{source}: {size:,} {example}s need one label each, or one row of targets each, but "
            f"the labels have shape {given.shape}."
        )
    given = given.reshape(size) if given.size == size else given
    missing = is_missing(given)
    if missing.all():
        return np.full(given.shape, np.nan)
    # Filling the gaps keeps the position of an infinite entry right in the message.
    filled = given.copy()
    filled[missing] = given[~missing][:1]
    raw = _as_labels(filled, what)
    if raw.ndim > 1 and raw.dtype.kind == "U":
        raise InputError(f"{source}: several targets must be numbers, not {str(raw[0, 0])!r}.")
    return _with_missing(raw, missing) if missing.any() else raw


def column_names(labels: Labels) -> tuple[str, ...]:
    """The names of the targets, if they are the named columns of a data frame."""
    names = tuple(getattr(labels, "columns", ()))
    return names if len(names) > 1 and all(isinstance(name, str) for name in names) else ()


def concatenate_raw(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates raw labels, without turning an unlabelled part's NaN into a string or True."""
    if len({part.dtype.kind in "UOb" for part in parts}) > 1:
        parts = [np.where(is_missing(part), np.array(None), part) for part in parts]
    return np.concatenate(parts)


def _as_array(values: Labels, what: str) -> np.ndarray:
    """The labels as an array in which missing entries can still be recognised."""
    if isinstance(values, np.ma.MaskedArray):
        return _with_missing(values.data, np.ma.getmaskarray(values))
    if isinstance(values, list | tuple):
        values = [None if value is np.ma.masked else value for value in values]
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(
            f"{what} must be single numbers or strings, not lists of them that differ in length."
        ) from None
    # NumPy would turn NaN among strings into the class "nan", and booleans beside NaN into numbers.
    is_mixed = array.dtype.kind in "US" or (array.dtype.kind == "f" and np.isnan(array).any())
    return np.asarray(values, object) if is_mixed and isinstance(values, list | tuple) else array


def _with_missing(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    is_numeric = values.dtype.kind in "iuf"
    return np.where(missing, np.array(np.nan if is_numeric else None), values)


def is_quantity(values: np.ndarray, counts: np.ndarray) -> bool:
    """Whether whole numbers are spread as measurements are, and as the codes of classes are not."""
    if len(values) <= FEW_CLASSES or values.dtype.kind not in "if":
        return False
    is_numbered = values[0] in (0, 1) and values[-1] < 1.25 * len(values)
    is_dense = np.ptp(values) < 4 * len(values) * np.diff(values).min()
    return not is_numbered and (2 * len(values) > counts.sum() or (is_dense and 1 in counts))


def fit_classes(
    schema: Schema, raw: np.ndarray, *, regression: bool | None, names: Sequence[str] = ()
) -> Schema:
    """The schema with the class map of these labels. Fractions are real targets."""
    schema = dataclasses.replace(as_regression(schema), from_classes=False, targets=())
    if raw.ndim > 1:
        numbered = [f"target {column + 1}" for column in range(raw.shape[1])]
        schema = dataclasses.replace(schema, targets=tuple(names or numbered))
    known = known_labels(raw)
    if regression or known.dtype.kind == "f" or not known.size:
        return schema
    values, counts = np.unique(known, return_counts=True)
    classes = tuple(values.tolist())
    if raw.ndim > 1:
        pairs = [(False, True)] if known.dtype.kind == "b" else [(0, 1), (-1, 1)]
        pair = next((each for each in pairs if set(classes) <= set(each)), ())
        return dataclasses.replace(schema, binary_targets=pair)
    if regression is None and is_quantity(values, counts):
        return dataclasses.replace(schema, from_classes=True)
    warn_if_misspelt(classes, "classes")
    if known.dtype.kind == "b":
        classes = (False, True)
    elif set(classes) <= {-1, 1}:
        classes = (-1, 1)
    return dataclasses.replace(schema, classes=classes)


def reuse_classes(schema: Schema, raw: np.ndarray, source: str) -> Schema:
    """The schema for these labels under ``like=``: unchanged, unless they are unseen numbers."""
    expected, found = len(schema.targets) or 1, raw[0].size if raw.ndim > 1 else 1
    if found != expected:
        raise InputError(
            f"{source}: the numbers of targets differ: expected {expected}, found {found}. Give "
            "both sets the same targets."
        )
    if schema.classes is None:
        return schema
    raw = known_labels(raw)
    new = np.unique(raw[index_in(raw, schema.classes) < 0]).tolist()
    if schema.other_classes != "refused":
        # A misspelt class would be dropped, or counted among the rest.
        chosen = schema.classes[1:] if schema.other_classes == "negative" else schema.classes
        warn_if_misspelt([*chosen, *new], "classes")
    elif new and schema.has_numeric_classes and len(schema.classes) != 2 and raw.dtype.kind != "U":
        warn(
            f"{source} has the labels {format_values(new)}, which are not among the classes "
            f"{format_values(schema.classes)}, so its labels are read as real-valued targets. If "
            "that is meant, load the first set with regression=True (--regression)."
        )
        return as_regression(schema)
    return schema


def as_regression(schema: Schema) -> Schema:
    """The schema in which numeric classes are real-valued targets."""
    return dataclasses.replace(with_classes(schema, None, "refused"), from_classes=True)


def class_labels(classes: Sized) -> np.ndarray:
    """The label of each class, in order: ±1 for two classes, and otherwise 0 … k − 1."""
    return np.array([-1, 1]) if len(classes) == 2 else np.arange(len(classes))


def class_indices(labels: np.ndarray) -> np.ndarray:
    """The place of each label's class, or 0 if it is missing. Two classes have the labels ±1."""
    return np.nan_to_num(labels).clip(0).astype(int)


def class_names(classes: tuple[Symbol, ...], labels: np.ndarray) -> np.ndarray:
    """The class of each label: the inverse of `class_labels`."""
    is_mixed = len({isinstance(name, str) for name in classes}) > 1
    names = np.array(classes, object if is_mixed else None)
    return names[class_indices(labels)]


def encode_targets(schema: Schema, raw: np.ndarray, source: str) -> np.ndarray:
    """The float32 labels, with NaN for missing labels and for classes that the schema drops."""
    labels = np.full(raw.shape, np.nan, np.float32)
    if (known := known_labels(raw)).size:
        labels[~is_missing(raw)] = _encode_known(schema, known, source)
    return labels


def _encode_known(schema: Schema, raw: np.ndarray, source: str) -> np.ndarray:
    if schema.binary_targets:
        schema = with_classes(schema, schema.binary_targets, "refused")
    if schema.classes is None:
        if raw.dtype.kind == "U":
            raise InputError(f"{source}: real-valued targets must be numbers, not {str(raw[0])!r}.")
        return raw.astype(np.float32)
    index, labels = index_in(raw, schema.classes), class_labels(schema.classes)
    if schema.other_classes == "negative":
        return labels[np.maximum(index, 0)].astype(np.float32)
    unknown = index < 0
    if unknown.all() or (unknown.any() and schema.other_classes == "refused"):
        numeric = schema.has_numeric_classes and raw.dtype.kind != "U"
        real = ", or load both with regression=True if they are real-valued" if numeric else ""
        raise InputError(
            f"{source} has the classes {format_values(np.unique(raw[unknown]).tolist())}, which "
            f"are not among the expected {format_values(schema.classes)}. Give both sets the same "
            f"labels{real}."
        )
    return np.where(unknown, np.nan, labels[index]).astype(np.float32)


def with_classes(schema: Schema, classes: tuple[Symbol, ...] | None, others: str) -> Schema:
    """The schema with these classes, and with ``others`` as the treatment of any other."""
    return dataclasses.replace(
        schema, classes=classes, other_classes=others, output_per_class=False, binary_targets=()
    )
