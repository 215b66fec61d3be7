"""Decides which columns of a table are the ids, the labels, the split and the features."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from mfgnn.errors import InputError, warn
from mfgnn.graphs.features import numbered_attributes
from mfgnn.graphs.options import Options, spell
from mfgnn.graphs.readers import leaks
from mfgnn.graphs.readers.conventions import PART_WORDS, mask_unlabelled, normalise
from mfgnn.graphs.readers.frames import NO_VALUE, Frame
from mfgnn.graphs.schema import Schema, format_values
from mfgnn.graphs.targets import FEW_CLASSES, is_quantity

# The usual names of each column, by the option that overrides them. The first one found is used.
USUAL_NAMES = {
    "id_column": ("id", "node", "node_id", "vertex", "vertex_id", "name"),
    "graph_column": ("graph", "graph_id"),
    "source_column": ("source", "src", "from", "sender", "source_id", "src_id", "node1", "id1"),
    "target_column": ("target", "dst", "to", "receiver", "target_id", "dst_id", "node2", "id2"),
    "weight_column": ("weight", "edge_weight"),
    "smiles_column": ("smiles", "smi"),
    "split": ("split",),
}
# The schema's name for the column of a (node, feature) pair starts with this.
PAIR_PREFIX = "feature="
_LABELS = ("label", "class", "target")
_CLASS_NAMES = ("class", "category")
_MASKS = {part: [f"{word}_mask" for word in words] for part, words in PART_WORDS.items()}
_NO_PART = ("none", "unused", "unlabelled", "unlabeled", "other", "na", "n/a", "-")
_REAL_TARGETS, _CLASSES = "regression=True (--regression)", "regression=False (--no-regression)"
_DISPLAY_NAMES = ("label", "name", "title")


def names_of(option: str, options: Options) -> tuple[str, ...]:
    """The name that an option gives to its column, or else that of training and the usual ones."""
    if (given := getattr(options, option)) is not None:
        return (given,) if isinstance(given, str) else given
    return (*_chosen_in_training(option, options), *USUAL_NAMES.get(option, ()))


def find(frame: Frame, option: str, options: Options, *, required: bool = False) -> str | None:
    """The column of an option. One that was chosen by name, here or in training, must exist."""
    if required or getattr(options, option) or _chosen_in_training(option, options):
        return frame.require(names_of(option, options), f"Choose one with {spell(option)}.")
    return frame.find(USUAL_NAMES[option])


def _chosen_in_training(option: str, options: Options) -> list[str]:
    return [name for key, name in options.training.key_columns if key == option]


def text_columns(options: Options) -> list[str]:
    """The names of columns in which 007 may be other than 7."""
    keys = [name for option in USUAL_NAMES for name in names_of(option, options)]
    known = (*options.training.label_columns, *options.training.node_label_columns)
    chosen = (*(options.label or ()), *(options.node_labels or ()), *known)
    keys += ["feature", *names_of("pair_columns", options)[:2]]
    return [*(set(keys) - set(names_of("weight_column", options))), *_LABELS, "y", *chosen]


def read_examples(
    frame: Frame, options: Options, keys: Sequence[str]
) -> tuple[list[str], list[str], np.ndarray | None]:
    """The label columns, the split columns, and any labels of the rows, which ``keys`` name."""
    split = find_split(frame, options)
    names = find_labels(frame, options, [*keys, *split])
    if overlap := set(names) & {*keys, *split}:
        raise InputError(
            f"{frame.source}: the column {overlap.pop()!r} holds ids or the split, not labels."
        )
    is_labelled = names and not options.ignore_labels
    return names, split, read_labels(frame, names, options) if is_labelled else None


def target_names(names: Sequence[str], options: Options) -> tuple[str, ...]:
    """The names of the label columns, as training spelt them."""
    spelling = {normalise(name): name for name in options.training.label_columns}
    return tuple(spelling.get(normalise(name), name) for name in names)


def find_labels(frame: Frame, options: Options, taken: Collection[str]) -> list[str]:
    """The label columns, which are none if the table has none. ``taken`` have other uses."""
    known = options.training.label_columns
    if options.ignore_labels:
        return [name for given in options.label or known if (name := frame.find([given]))]
    if options.label is not None:
        advice = f"Choose one with {spell('label')}."
        chosen = [frame.require([name], advice) for name in options.label]
        if len(chosen) == 1 and _is_identifier(frame, chosen[0], options):
            raise InputError(
                f"{frame.source}: the column {_why_no_classes(frame, chosen[0])} Choose another "
                f"with {spell('label')}."
            )
        return chosen
    if known and all(found := [frame.find([name]) for name in known]):
        return [name for name in found if name]
    return _guess_label(frame, options, taken)


def read_labels(frame: Frame, names: Sequence[str], options: Options) -> np.ndarray:
    """The raw labels of each row, with NaN or None where they are missing."""
    if len(names) > 1:
        return np.column_stack([frame.numbers(name, blanks=True) for name in names])
    if options.expects_targets:
        return frame.numbers(names[0], blanks=True)
    as_text = _is_text((options.training.classes or ())[-1:])
    labels = frame.symbols(names[0], as_text=as_text, blanks=True)
    if labels.dtype == object:
        labels[pd.Index(labels).isin(_missing_words(frame, names[0]))] = None
        return labels
    words = frame.text(names[0])[1].str.lower()
    if words.isin(["true", "false"]).any() and words.isin(["true", "false", *NO_VALUE]).all():
        return np.array([False, True, None])[np.nan_to_num(labels, nan=2).astype(int)]
    return labels


def classes_or_quantity(
    frame: Frame, column: str, labels: np.ndarray, options: Options
) -> tuple[np.ndarray, bool]:
    """The labels of the examples with NaN for any −1 that marks none, and whether they are real."""
    if options.regression or not frame.is_numeric(column):
        return labels, False
    values = np.unique(labels[pd.notna(labels)])
    is_open = options.regression is None and options.like is None
    if labels.dtype != object and np.any(values % 1):
        return labels, False
    if values.tolist() == [-1, 0, 1] and not options.training.has_numeric_classes:
        if is_open:
            where, meaning, option = f"the column {column!r}", "a third class", _CLASSES
            if labels.ndim > 1:
                where, meaning, option = "the label columns", "a value", _REAL_TARGETS
            raise InputError(
                f"{frame.source}: in {where}, -1 beside 0 and 1 may be {meaning} or mark a missing "
                f"label. Confirm {meaning} with {option}, or leave the missing labels blank."
            )
        return labels, False
    masked = mask_unlabelled(labels, options)
    if labels.ndim > 1:
        return masked, False
    values, counts = np.unique(masked[pd.notna(masked)], return_counts=True)
    if not is_open or len(values) <= FEW_CLASSES or normalise(column).endswith(_CLASS_NAMES):
        return masked, False
    has_markers = counts.sum() < pd.notna(labels).sum()
    if labels.dtype != object and not has_markers and is_quantity(values, counts):
        return labels, True
    raise InputError(
        f"{frame.source}: the column {column!r} has {len(values):,} different values for "
        f"{counts.sum():,} examples, which may be classes or a quantity. Say which with "
        f"{_REAL_TARGETS} or {_CLASSES}."
    )


def _missing_words(frame: Frame, column: str) -> pd.Index:
    """The words that stand for no label. Among codes such as EU and AS, NA is one of them."""
    words = frame.text(column)[1]
    if "None" in words and frame.is_numeric(column):
        raise InputError(
            f"{frame.source}: 'None' among the numbers in {column!r} may be a class or a missing "
            "label. Write 'none' for a class, or leave the cell blank."
        )
    if len(words) > 1 and words.str.fullmatch("[A-Z]{2}").all():
        return words[:0]
    markers = [*NO_VALUE, "-"] if frame.is_numeric(column) else NO_VALUE
    # "Na" is sodium.
    return words[words.str.lower().isin(markers) & (words != "Na")]


def find_split(frame: Frame, options: Options) -> list[str]:
    """The split column, or else the columns that are masks of its parts."""
    if (column := find(frame, "split", options)) is not None:
        return [column]
    return [name for names in _MASKS.values() if (name := frame.find(names))]


def read_split(frame: Frame, names: Sequence[str]) -> dict[str, np.ndarray]:
    """A mask of the rows in each part of the split."""
    masks = {
        part: name for part in PART_WORDS if (name := frame.find(_MASKS[part])) and name in names
    }
    if masks or not names:
        return {part: frame.numbers(name, blanks=True) > 0 for part, name in masks.items()}
    codes, words = frame.text(names[0])
    plain = words.str.normalize("NFKC").str.lower().str.removesuffix(".")
    known = [*_NO_PART, *(word for part in PART_WORDS.values() for word in part)]
    if len(other := words[~plain.isin(known)]):
        warn(
            f"{frame.source}: the column {names[0]!r} has {format_values(other)}. These rows are "
            "in no part of the split, whose parts are train, valid and test."
        )
    return {
        part: np.isin(codes, np.flatnonzero(found))
        for part, spellings in PART_WORDS.items()
        if (found := plain.isin(spellings)).any()
    }


def read_features(
    frame: Frame, options: Options, taken: Collection[str], examples: leaks.Examples
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Numbers and categories: those chosen, or those of training, or else unused measurements."""
    schema = options.training
    numeric, categorical = options.features, options.node_labels
    whole = (*(categorical or ()), *schema.node_label_columns)
    frame = frame.with_vectors_split({*taken, *(frame.find([name]) or name for name in whole)})
    if numeric is not None:
        numeric = tuple(entry for name in numeric for entry in _entries_of(frame, name))
    if options.like and _names_its_columns(schema):
        attributes = tuple(name for name in schema.attributes if not name.startswith(PAIR_PREFIX))
        numeric = _spelt_as(attributes, numeric)
        categorical = _spelt_as(schema.node_label_columns, categorical)
    advice = "The model was trained on it." if options.like else "Choose from these."

    def column_of(name: str) -> str:
        if (column := frame.require([name], advice)) in taken:
            raise InputError(
                f"{frame.source}: the column {column!r} holds the ids, the labels or the split, so "
                "it cannot be a feature."
            )
        return column

    as_text = dict(zip(schema.node_label_columns, schema.node_labels, strict=False))
    categories = {name: column_of(name) for name in categorical or ()}
    if numeric is None:
        numeric = _default_features(frame, {*taken, *categories.values()}, examples)
    choose = f", or choose columns with {spell('features')} and {spell('node_labels')}"
    otherwise = "" if options.like else choose
    return (
        {name: frame.numbers(column_of(name), advice=otherwise) for name in numeric},
        {
            name: _as_categories(frame.symbols(column, as_text=_is_text(as_text.get(name, ()))))
            for name, column in categories.items()
        },
    )


def _as_categories(values: np.ndarray) -> np.ndarray:
    """Strings, or integers where all the numbers are whole."""
    if values.dtype == object:
        return values.astype(str)
    return values if np.any(values % 1) else values.astype(np.int64)


def _entries_of(frame: Frame, name: str) -> list[str]:
    """The columns into which a column of vectors was split, or else the name itself."""
    if frame.find([name]) is not None:
        return [name]
    start = f"{normalise(name)}["
    return [column for column in frame.cells if normalise(column).startswith(start)] or [name]


def _is_text(values: Sequence[object]) -> bool:
    return any(isinstance(value, str) for value in values)


def _names_its_columns(schema: Schema) -> bool:
    """Whether the schema has the names of a table's columns, or says that none was used."""
    numbered = schema.attributes[:1] in (("",), numbered_attributes(1))
    return not numbered and len(schema.node_label_columns) == len(schema.node_labels)


def _spelt_as(known: tuple[str, ...], given: tuple[str, ...] | None) -> tuple[str, ...]:
    if given is None or set(map(normalise, given)) == set(map(normalise, known)):
        return known
    return given


def _is_identifier(frame: Frame, column: str, options: Options | None = None) -> bool:
    """Whether nearly every row has a value of its own, which is not a real-valued target."""
    cells = frame.cells[column]
    distinct = cells.nunique()
    # A few labelled rows, one for each class, are all different too.
    if distinct < max(3, 0.9 * cells.count(), min(len(frame) / 2, 20)):
        return False
    if not frame.is_numeric(column):
        return True
    # Gephi's Label may number the nodes. Any other column of many numbers may be a quantity.
    is_target = options is not None and (options.label or normalise(column) != "label")
    if (options is not None and options.expects_targets) or (is_target and distinct > FEW_CLASSES):
        return False
    values = frame.symbols(column, blanks=True)
    return values.dtype == object or not np.any(values % 1 > 0)


def _why_no_classes(frame: Frame, column: str) -> str:
    reason = f"{column!r} has a different value in nearly every row, so it holds no classes."
    return f"{reason} Real targets need {_REAL_TARGETS}." if frame.is_numeric(column) else reason


def _guess_label(frame: Frame, options: Options, taken: Collection[str]) -> list[str]:
    """The one column with a label's usual name, or else the one column of repeated words."""
    features = (*(options.features or ()), *(options.node_labels or ()))
    features += (*options.training.attributes, *options.training.node_label_columns)
    used = {*map(normalise, (*features, *taken, *leaks.bookkeeping(frame)))}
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
    is_guess = not candidates and not options.training.label_columns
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
    passed_over = f" {_why_no_classes(frame, names[0])}" if names else ""
    if is_guess and candidates:
        warn(
            f"{frame.source}: the classes are taken from {candidates[0]!r}, the only column of "
            f"repeated words.{passed_over} Confirm it or choose another with {spell('label')}."
        )
    elif is_guess and options.like is None:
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


def _default_features(
    frame: Frame, taken: Collection[str], examples: leaks.Examples
) -> tuple[str, ...]:
    free = [name for name in frame.columns if name not in taken]
    masks = [name for names in _MASKS.values() for name in names]
    reserved = {*map(normalise, (*_LABELS, *USUAL_NAMES["id_column"], "split", *masks))}
    if frame.find(["x"]) is None and not any(normalise(name) in _LABELS for name in taken):
        reserved.add("y")
    reasons = {name: why for name, why in leaks.bookkeeping(frame).items() if name in free}
    numeric = [
        name
        for name in free
        if name not in reasons and normalise(name) not in reserved and frame.is_numeric(name)
    ]
    reasons |= leaks.find_leaks(frame, numeric, examples)
    if reasons:
        groups = [
            f"{format_values([name for name in reasons if reasons[name] == why], 20)} ({why})"
            for why in dict.fromkeys(reasons.values())
        ]
        warn(
            f"{frame.source}: these columns are left out of the features: {'; '.join(groups)}. To "
            f"use one, name it with the others in {spell('features')}."
        )
    accounted = {*numeric, *reasons}
    unused = [
        name
        for name in free
        if name not in accounted
        and not (normalise(name) in _DISPLAY_NAMES and _is_identifier(frame, name))
    ]
    if unused:
        warn(
            f"{frame.source}: the columns {format_values(unused)} are not used. Choose columns of "
            f"numbers with {spell('features')}, and of categories with {spell('node_labels')}."
        )
    return tuple(name for name in numeric if name not in reasons)
