"""Decides which columns of a table are the ids, the labels, the split and the features."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mfgnn.errors import InputError, warn
from mfgnn.graphs.preprocessing import numbered_attributes
from mfgnn.graphs.readers.frames import Frame, normalise
from mfgnn.graphs.readers.options import ReadOptions, spell
from mfgnn.graphs.schema import Schema, format_values

# The usual names of each column, by the option that overrides them. The first one found is used.
USUAL_NAMES = {
    "id_column": ("id", "node", "node_id", "vertex", "vertex_id", "name"),
    "graph_column": ("graph", "graph_id"),
    "source_column": ("source", "src", "from", "sender", "source_id", "src_id", "node1", "id1"),
    "target_column": ("target", "dst", "to", "receiver", "target_id", "dst_id", "node2", "id2"),
    "weight_column": ("weight", "edge_weight"),
    "split": ("split",),
}
# The schema's name for the column of a (node, feature) pair starts with this.
PAIR_PREFIX = "feature="
_LABELS = ("label", "class", "target")
_PARTS = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}
_MASKS = {part: [f"{word}_mask" for word in words] for part, words in _PARTS.items()}
_NO_PART = ("none", "unused", "unlabelled", "unlabeled", "other", "na", "n/a", "-")
_DISPLAY_NAMES = ("label", "name", "title")
# Gephi stores a drawing in these, and its colours usually show the classes.
_COLOURS, _GEOMETRY = ("r", "g", "b"), ("x", "y", "z", "size")


class Features(NamedTuple):
    """The feature columns of a node table."""

    numeric: dict[str, np.ndarray]
    categorical: dict[str, np.ndarray]


def names_of(option: str, options: ReadOptions) -> tuple[str, ...]:
    """The name that an option gives to its column, or else that of training and the usual ones."""
    if (given := getattr(options, option)) is not None:
        return (given,)
    return (*filter(None, [_chosen_in_training(option, options)]), *USUAL_NAMES[option])


def find(frame: Frame, option: str, options: ReadOptions, *, required: bool = False) -> str | None:
    """The column of an option. One that was chosen by name, here or in training, must exist."""
    if required or getattr(options, option) or _chosen_in_training(option, options):
        return frame.require(names_of(option, options), f"Choose one with {spell(option)}.")
    return frame.find(USUAL_NAMES[option])


def _chosen_in_training(option: str, options: ReadOptions) -> str | None:
    return dict(options.schema.key_columns).get(option) if options.schema else None


def text_columns(options: ReadOptions) -> list[str]:
    """The names of columns in which 007 may be other than 7."""
    keys = [name for option in USUAL_NAMES for name in names_of(option, options)]
    schema = options.schema or Schema()
    known = (*schema.label_columns, *schema.node_label_columns)
    chosen = (*(options.label or ()), *(options.node_labels or ()), *known)
    return [*(set(keys) - set(names_of("weight_column", options))), *_LABELS, *chosen, "feature"]


def find_labels(frame: Frame, options: ReadOptions, taken: Collection[str]) -> list[str]:
    """The label columns, which are none if the table has none. ``taken`` have other uses."""
    known = options.schema.label_columns if options.schema else ()
    if options.ignore_labels:
        return [name for given in options.label or known if (name := frame.find([given]))]
    if options.label is not None:
        advice = f"Choose one with {spell('label')}."
        chosen = [frame.require([name], advice) for name in options.label]
        if len(chosen) == 1 and _is_identifier(frame, chosen[0], options):
            raise InputError(
                f"{frame.source}: the column {chosen[0]!r} has a different value in nearly every "
                "row, so it holds no classes. Choose another, or give regression=True "
                "(--regression) if these are real-valued targets."
            )
        return chosen
    if known and all(found := [frame.find([name]) for name in known]):
        return [name for name in found if name]
    return _guess_label(frame, options, taken)


def read_labels(frame: Frame, names: Sequence[str], options: ReadOptions) -> np.ndarray:
    """The raw labels of each row, with NaN or None where they are missing."""
    schema = options.schema
    if len(names) > 1:
        return np.column_stack([frame.numbers(name, blanks=True) for name in names])
    if options.regression:
        return frame.numbers(names[0], blanks=True)
    as_text = schema is not None and schema.classes is not None and _is_text(schema.classes[-1:])
    return frame.symbols(names[0], as_text=as_text, blanks=True)


def find_split(frame: Frame, options: ReadOptions) -> list[str]:
    """The split column, or else the columns that are masks of its parts."""
    if (column := find(frame, "split", options)) is not None:
        return [column]
    return [name for names in _MASKS.values() if (name := frame.find(names))]


def read_split(frame: Frame, names: Sequence[str]) -> dict[str, np.ndarray]:
    """A mask of the rows in each part of the split."""
    masks = {part: name for part in _PARTS if (name := frame.find(_MASKS[part])) and name in names}
    if masks or not names:
        return {part: frame.numbers(name, blanks=True) > 0 for part, name in masks.items()}
    codes, words = frame.text(names[0])
    plain = words.str.lower()
    known = [*_NO_PART, *(word for part in _PARTS.values() for word in part)]
    if len(other := words[~plain.isin(known)]):
        warn(
            f"{frame.source}: the column {names[0]!r} has {format_values(other)}. These rows are "
            "in no part of the split, whose parts are train, valid and test."
        )
    return {
        part: np.isin(codes, np.flatnonzero(found))
        for part, spellings in _PARTS.items()
        if (found := plain.isin(spellings)).any()
    }


def read_features(frame: Frame, options: ReadOptions, taken: Collection[str]) -> Features:
    """The chosen columns, or those of training, or else all unused columns of numbers."""
    schema = options.schema
    numeric, categorical = options.features, options.node_labels
    if schema is not None and _names_its_columns(schema):
        attributes = tuple(name for name in schema.attributes if not name.startswith(PAIR_PREFIX))
        numeric = _spelt_as(attributes, numeric)
        categorical = _spelt_as(schema.node_label_columns, categorical)
    advice = "The model was trained on it." if schema else "Choose from these."

    def column_of(name: str) -> str:
        if (column := frame.require([name], advice)) in taken:
            raise InputError(
                f"{frame.source}: the column {column!r} holds the ids, the labels or the split, so "
                "it cannot be a feature."
            )
        return column

    as_text = (
        dict(zip(schema.node_label_columns, schema.node_labels, strict=False)) if schema else {}
    )
    categories = {name: column_of(name) for name in categorical or ()}
    if numeric is None:
        numeric = _default_features(frame, {*taken, *categories.values()})
    otherwise = (
        "" if schema else f", or choose columns with {spell('features')} and {spell('node_labels')}"
    )
    return Features(
        {name: frame.numbers(column_of(name), advice=otherwise) for name in numeric},
        {
            name: frame.symbols(column, as_text=_is_text(as_text.get(name, ())))
            for name, column in categories.items()
        },
    )


def _is_text(values: Sequence[object]) -> bool:
    return any(isinstance(value, str) for value in values)


def _names_its_columns(schema: Schema) -> bool:
    """Whether the schema has the names of a table's columns, or says that none was used."""
    numbered = schema.attributes[:1] in (("",), numbered_attributes(1))
    return not numbered and len(schema.node_label_columns) == len(schema.node_labels)


def _spelt_as(known: tuple[str, ...], given: tuple[str, ...] | None) -> tuple[str, ...]:
    same = given is None or set(map(normalise, given)) == set(map(normalise, known))
    return known if given is None or same else given


def _is_identifier(frame: Frame, column: str, options: ReadOptions | None = None) -> bool:
    """Whether nearly every row has a value of its own, which is not a real-valued target."""
    cells = frame.cells[column]
    distinct = cells.nunique()
    # A few labelled rows, one for each class, are all different too.
    if distinct < max(3, 0.9 * cells.count(), min(len(frame) / 2, 20)):
        return False
    if not frame.is_numeric(column):
        return True
    if options is not None and options.regression:
        return False
    values = frame.symbols(column, blanks=True)
    return values.dtype == object or not np.any(values % 1 > 0)


def _guess_label(frame: Frame, options: ReadOptions, taken: Collection[str]) -> list[str]:
    """The one column with a label's usual name, or else the one column of repeated words."""
    features = (*(options.features or ()), *(options.node_labels or ()))
    if options.schema is not None:
        features += (*options.schema.attributes, *options.schema.node_label_columns)
    used = {*map(normalise, features), *map(normalise, taken)}
    free = [name for name in frame.columns if normalise(name) not in used]
    usual = [name for name in free if normalise(name) in _LABELS]
    if not usual and frame.find(["x"]) is None:
        usual = [name for name in free if normalise(name) == "y"]
    names = [
        name
        for name in usual
        if _is_identifier(frame, name, options) or any(_is_copy(frame, name, key) for key in taken)
    ]
    candidates = [name for name in usual if name not in names]
    # Under like=, another column of words would hold other classes than those of training.
    is_guess = not candidates and not (options.schema and options.schema.label_columns)
    if is_guess:
        words = [name for name in free if name not in usual and not frame.is_numeric(name)]
        candidates = [
            name
            for name in words
            if frame.cells[name].nunique() > 1 and not _is_identifier(frame, name)
        ]
    if len(candidates) > 1:
        raise InputError(
            f"{frame.source}: the labels may be in any of the columns {format_values(candidates)}. "
            f"Choose one with {spell('label')}."
        )
    passed_over = f" {names[0]!r} has a different value in nearly every row." if names else ""
    if names and not candidates and frame.is_numeric(names[0]):
        passed_over += " Give regression=True (--regression) if these are real-valued targets."
    if is_guess and candidates:
        warn(
            f"{frame.source}: the classes are taken from {candidates[0]!r}, the only column of "
            f"repeated words.{passed_over} Confirm it or choose another with {spell('label')}."
        )
    elif is_guess and options.schema is None:
        warn(
            f"{frame.source} has no column of labels, so it serves only for prediction."
            f"{passed_over} Its columns are {format_values(frame.columns, 20)}: choose one with "
            f"{spell('label')}."
        )
    return candidates


def _is_copy(frame: Frame, column: str, other: str) -> bool:
    """Whether two columns have the same text, as Gephi's Label has for a node without a name."""
    first, second = frame.cells[column], frame.cells[other]
    return bool(pd.Series.equals(first.astype(object), second.astype(object)))


def _default_features(frame: Frame, taken: Collection[str]) -> tuple[str, ...]:
    free = [name for name in frame.columns if name not in taken]
    masks = [name for names in _MASKS.values() for name in names]
    reserved = {*map(normalise, (*_LABELS, *USUAL_NAMES["id_column"], "split", *masks, "index"))}
    if all(frame.find([colour]) for colour in _COLOURS) and frame.find(["size"]):
        reserved |= {*_COLOURS, *_GEOMETRY}
    if frame.find(["x"]) is None and not any(normalise(name) in _LABELS for name in taken):
        reserved.add("y")
    chosen = tuple(
        name
        for name in free
        if normalise(name) not in reserved
        and not normalise(name).startswith("unnamed")
        and frame.is_numeric(name)
    )
    unused = [
        name
        for name in free
        if name not in chosen
        and not (normalise(name) in _DISPLAY_NAMES and _is_identifier(frame, name))
    ]
    if unused:
        warn(
            f"{frame.source}: the columns {format_values(unused)} are not used. Choose columns of "
            f"numbers with {spell('features')}, and of categories with {spell('node_labels')}."
        )
    return chosen
