"""From the output of any reader to the fields of a data set: edges, features and labels."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

import jraph
import numpy as np
import scipy.sparse

from mfgnn.errors import InputError, warn
from mfgnn.graphs import batches, edges, splits
from mfgnn.graphs.raw import RawGraphs as RawGraphs
from mfgnn.graphs.scaling import Unscaled, apply_scaling, fit_scaling
from mfgnn.graphs.schema import Schema, format_values, weights_differ
from mfgnn.graphs.targets import (
    check_targets,
    encode_targets,
    fit_classes,
    index_in,
    reuse_classes,
    warn_if_misspelt,
)

MAX_NODE_LABELS = 5_000
MAX_FEATURE_BYTES = 2 * 2**30
# Degree features have the norm 1 at this degree. It is fixed, so that no graph affects another.
_UNIT_DEGREE = 100
NODE_TASK_ADVICE = "For a label on each node of one graph, use mfgnn.NodeDataset."


class Options(TypedDict, total=False):
    """The options that every converter shares with `load`, which describes them."""

    like: Any
    scale: bool
    regression: bool | None
    drop_empty: bool
    ignore_edge_weights: bool
    ignore_unknown_node_labels: bool


class DatasetFields(NamedTuple):
    """The fields of a data set but its name, still with the examples of dropped classes."""

    graphs: jraph.GraphsTuple
    labels: np.ndarray
    raw_labels: np.ndarray
    schema: Schema
    splits: splits.Splits
    ids: np.ndarray | None
    positions: np.ndarray
    unscaled: Unscaled | None


def preprocess(
    raw: RawGraphs,
    *,
    attributes: bool,
    like: Any = None,
    scale: bool = False,
    regression: bool | None = None,
    drop_empty: bool = False,
    ignore_edge_weights: bool = False,
    ignore_unknown_node_labels: bool = False,
) -> DatasetFields:
    """Cleans the edges and encodes features and labels, with a new schema or that of ``like``."""
    non_empty = _non_empty_mask(raw, drop_empty)
    kept = np.ones(raw.num_examples, bool) if raw.node_task else non_empty
    given = splits.check_splits(raw.splits, len(kept), raw.source, raw.example_name)
    if raw.ids is not None and len(raw.ids) != len(kept):
        raise InputError(
            f"{raw.source} has {len(kept):,} {raw.example_name}s, but {len(raw.ids):,} ids."
        )
    targets = None if raw.targets is None else _check_targets(raw)[kept]
    raw = _with_canonical_attributes(raw)
    ignore_edge_weights |= like is not None and schema_of(like).ignore_edge_weights
    simple = edges.simplify(raw, ignore_weights=ignore_edge_weights)
    degrees = np.bincount(simple.senders, minlength=int(raw.n_node.sum()))
    if like is None:
        schema = _fit_features(raw, attributes=attributes, scale=scale)
        schema = _with_origin(schema, raw, ignore_edge_weights)
        schema = dataclasses.replace(schema, weighted=simple.weights is not None)
    else:
        schema = dataclasses.replace(
            schema_of(like), output_per_class=False, loss=None, node_task=raw.node_task
        )
        rescales = scale and not schema.is_scaled and schema.attributes
        if rescales or (regression and not schema.has_real_targets):
            raise InputError("like= fixes the scaling and the targets: set those on the first set.")
        lacks_weights = raw.edge_weights is None and degrees.any() and not ignore_edge_weights
        if (schema.weighted and lacks_weights) or (
            schema.weighted is False and simple.weights is not None
        ):
            raise InputError(weights_differ(bool(schema.weighted), raw.source))
    nodes = _encode_features(schema, raw, degrees, ignore_unknown_node_labels)
    unscaled = None
    if schema.scaling and _match_columns(schema, raw) is schema:
        unscaled = Unscaled(np.array(raw.attributes), is_borrowed=like is not None)
    features, schema = edges.encode_features(raw, simple, schema, fit=like is None)
    graphs = batches.pack(
        nodes, simple.senders, simple.receivers, raw.n_node[non_empty], simple.weights, features
    )
    if targets is None:
        size = np.count_nonzero(kept)
        targets = np.full((size, len(schema.targets)) if schema.targets else size, np.nan)
    elif like is None:
        is_real = raw.real_targets or regression
        schema = fit_classes(schema, targets, regression=is_real, names=raw.target_names)
    else:
        schema = reuse_classes(schema, targets, raw.source)
        if raw.target_names and sorted(raw.target_names) == sorted(set(schema.targets)):
            targets = targets[:, [raw.target_names.index(name) for name in schema.targets]]
    labels = encode_targets(schema, targets, raw.source)
    ids = None if raw.ids is None else np.asarray(raw.ids)[kept]
    parts, positions = splits.reindex(given, kept), np.flatnonzero(kept)
    return DatasetFields(graphs, labels, targets, schema, parts, ids, positions, unscaled)


def schema_of(like: Any) -> Schema:
    """The schema of a data set, a measure, or anything that holds a measure."""
    like = getattr(like, "measure", like)
    schema = getattr(like, "schema", like)
    if not isinstance(schema, Schema):
        raise InputError(
            "like= takes a data set or a model trained on one, but this "
            f"{type(like).__name__} has no feature columns."
        )
    return schema


def _with_origin(schema: Schema, raw: RawGraphs, ignore_edge_weights: bool) -> Schema:
    """The schema with what ``like=`` needs to read another source in the same way."""
    return dataclasses.replace(
        schema,
        label_columns=raw.label_columns,
        node_label_columns=raw.node_label_columns,
        key_columns=raw.key_columns,
        node_task=raw.node_task,
        ignore_edge_weights=bool(ignore_edge_weights) and raw.edge_weights is not None,
    )


def _non_empty_mask(raw: RawGraphs, drop_empty: bool) -> np.ndarray:
    kept = raw.n_node > 0
    if not kept.any():
        raise InputError(f"{raw.source} holds no graph with nodes.")
    if not kept.all() and not drop_empty:
        caveat = ", unless a file is truncated or there are extra labels"
        cause = "" if kept[-1] or not raw.index_base else caveat
        empty = (np.flatnonzero(~kept) + raw.index_base).tolist()
        which = f"number {format_values(empty, 5)}, counting from {raw.index_base}"
        if raw.ids is not None:
            which = format_values(np.asarray(raw.ids)[~kept].tolist(), 5)
        raise InputError(
            f"{raw.source} has {len(empty):,} graph{'s' * (len(empty) > 1)} with no nodes: "
            f"{which}. Leave such graphs out with drop_empty=True (--drop-empty){cause}."
        )
    return kept


def _check_targets(raw: RawGraphs) -> np.ndarray:
    is_single = not raw.node_task and len(raw.n_node) == 1
    if is_single and operator.length_hint(raw.targets) == raw.n_node[0] > 1:
        raise InputError(
            f"{raw.source} holds one graph and a label for each of its {raw.n_node[0]:,} nodes, "
            f"but a data set of graphs needs one label for each graph. {NODE_TASK_ADVICE}"
        )
    return check_targets(raw.targets, raw.num_examples, raw.source, raw.example_name)


def _with_canonical_attributes(raw: RawGraphs) -> RawGraphs:
    """The graphs with any sparse attributes as a CSR copy for a node task, and dense otherwise."""
    if not scipy.sparse.issparse(raw.attributes):
        return raw
    if not raw.node_task:
        _check_dense_size(raw, *raw.attributes.shape)
        return dataclasses.replace(raw, attributes=raw.attributes.toarray())
    attributes = scipy.sparse.csr_array(raw.attributes, dtype=np.float64, copy=True)
    attributes.sum_duplicates()
    return dataclasses.replace(raw, attributes=attributes)


def _check_dense_size(raw: RawGraphs, num_nodes: int, num_columns: int) -> None:
    if 4 * num_nodes * num_columns > MAX_FEATURE_BYTES:
        advice = "give the features as a sparse matrix" if raw.node_task else "use fewer graphs"
        raise InputError(
            f"{raw.source}: {num_nodes:,} nodes × {num_columns:,} feature columns is over the "
            f"limit of {MAX_FEATURE_BYTES >> 30} GiB. Merge rare node labels, or {advice}."
        )


def _fit_features(raw: RawGraphs, *, attributes: bool, scale: bool) -> Schema:
    """The schema of the feature columns of these graphs."""
    node_labels = _distinct_labels(raw) if _has_labels(raw) else ()
    for values in node_labels:
        warn_if_misspelt(values, "node labels")
    if attributes and raw.attributes is None:
        raise InputError(f"{raw.source} has no node attributes. Leave out the option attributes.")
    if raw.attributes is None and not node_labels:
        warn(
            f"{raw.source} has no node features, so a node of degree d gets the two features "
            f"(1, log(1 + d)/log({1 + _UNIT_DEGREE}))/√2."
        )
        return Schema(max_degree=_UNIT_DEGREE)
    if raw.attributes is None or (node_labels and not attributes):
        return Schema(node_labels=node_labels, scaling=() if scale and node_labels[1:] else None)
    values, is_sparse = _finite_attributes(raw), scipy.sparse.issparse(raw.attributes)
    return Schema(
        attributes=raw.attribute_names or ("",) * raw.attributes.shape[1],
        node_labels=node_labels,
        scaling=fit_scaling(values) if scale and not is_sparse else None,
        # Centring would make sparse features dense.
        unit_rows=scale and is_sparse,
        double_precision=not scale and _needs_double_precision(values),
    )


def _encode_features(
    schema: Schema, raw: RawGraphs, degrees: np.ndarray, ignore_unknown: bool
) -> Any:
    """The feature matrix in the schema's columns: sparse if the attributes in it are."""
    if schema.max_degree is not None and not _has_labels(raw):
        counted = np.minimum(degrees, schema.max_degree) if schema.clips_degrees else degrees
        features, given = _degree_features(counted, schema.max_degree), raw.attributes
        # Graphs that were exported come back with these very features.
        if given is None or (given.shape == features.shape and abs(given - features).max() < 1e-5):
            return features
    layout = _match_columns(schema, raw)
    dtype = np.float64 if schema.double_precision else np.float32
    if layout.attributes and scipy.sparse.issparse(raw.attributes):
        return _sparse_features(layout, raw, dtype, ignore_unknown)
    _check_dense_size(raw, len(degrees), layout.num_features)
    features = np.zeros((len(degrees), layout.num_features), dtype)
    for nodes, columns in _one_hot_entries(layout, raw, ignore_unknown):
        features[nodes, columns] = 1
    if layout.scaling is not None:
        features /= np.sqrt(len(layout.node_labels) + bool(layout.attributes))
    if width := len(layout.attributes):
        features[:, :width] = apply_scaling(_finite_attributes(raw), layout)
    if layout.unit_rows:
        features /= _row_divisors(features)[:, None]
    return features


def _sparse_features(layout: Schema, raw: RawGraphs, dtype: type, ignore_unknown: bool) -> Any:
    if layout.scaling is not None:
        raise InputError(
            f"{raw.source} has sparse features, and like= centres the features, which would make "
            "them dense. Give both sets dense features, or both sparse ones."
        )
    features = _finite_attributes(raw).astype(dtype)
    features.resize(features.shape[0], layout.num_features)
    for entries in _one_hot_entries(layout, raw, ignore_unknown):
        ones = np.ones(len(entries[0]), np.float32)
        features += scipy.sparse.csr_array((ones, entries), shape=features.shape)
    features.eliminate_zeros()
    features.sum_duplicates()
    if layout.unit_rows:
        features.data /= np.repeat(_row_divisors(features), np.diff(features.indptr))
    return features


def _row_divisors(features: Any) -> np.ndarray:
    norms = np.sqrt(batches.squared_norms(features))
    return np.where(norms > 0, norms, 1)


def _one_hot_entries(
    layout: Schema, raw: RawGraphs, ignore_unknown: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows and the columns of the ones in each block of node labels."""
    column = len(layout.attributes)
    for values, known in zip(raw.node_labels, layout.node_labels, strict=False):
        index = index_in(values, known)
        if (unknown := np.flatnonzero(index < 0)).size:
            _report_unknown_labels(raw, values, unknown, known, ignore_unknown)
        yield np.flatnonzero(index >= 0), column + index[index >= 0]
        column += len(known)


def _report_unknown_labels(
    raw: RawGraphs, values: np.ndarray, nodes: np.ndarray, known: tuple, ignored: bool
) -> None:
    first = raw.describe_example(nodes[0])
    if not ignored:
        raise InputError(
            f"{raw.source}: the feature columns differ. {first[0].upper()}{first[1:]} has the "
            f"node label {values[nodes[0]].item()!r}, and there are columns only for "
            f"{format_values(known)}. Load all graphs as one data set and split that, or give such "
            "nodes no label with ignore_unknown_node_labels=True (--ignore-unknown-node-labels)."
        )
    warn(
        f"{raw.source}: {len(nodes):,} of {len(values):,} nodes, starting with {first}, have "
        f"node labels that training did not see: {format_values(np.unique(values[nodes]).tolist())}"
        ". They keep their edges and get no label, which makes predictions less reliable."
    )


def _match_columns(schema: Schema, raw: RawGraphs) -> Schema:
    """How to fill the schema's columns. Unnamed columns match any columns of equal count."""
    width = 0 if raw.attributes is None else raw.attributes.shape[1]
    names = raw.attribute_names
    renamed = names != schema.attributes and _are_named(names) and _are_named(schema.attributes)
    has_attributes = not schema.attributes or (width == len(schema.attributes) and not renamed)
    has_labels = len(schema.node_labels) in (0, len(raw.node_labels))
    if has_attributes and has_labels and schema.max_degree is None:
        return schema
    found = Schema(attributes=names or ("",) * width, node_labels=_distinct_labels(raw))
    for layout in (found, dataclasses.replace(found, attributes=())):
        is_unnamed = schema.is_plain or (found.is_plain and schema.max_degree is None)
        if layout.num_features == schema.num_features and is_unnamed:
            return layout
    has = found.describe_features() if found.num_features else "no node features"
    raise InputError(
        f"{raw.source}: the feature columns differ. Expected {schema.describe_features()}, found "
        f"{has}. Give both sets the same node labels and attributes, and the same categorical= "
        "if the first had one."
    )


def _are_named(attributes: tuple[str, ...]) -> bool:
    return any(attributes) and attributes != numbered_attributes(len(attributes))


def _has_labels(raw: RawGraphs) -> bool:
    """Whether there are node labels, other than a dummy that the format requires."""
    if raw.may_have_dummy_labels:
        return any(np.any(column != column[0]) for column in raw.node_labels)
    return bool(raw.node_labels)


def _distinct_labels(raw: RawGraphs) -> tuple[tuple, ...]:
    distinct = [np.unique(column) for column in raw.node_labels]
    if (total := sum(map(len, distinct))) > MAX_NODE_LABELS:
        raise InputError(
            f"{raw.source} has {total:,} distinct node labels, and the limit for one-hot columns "
            f"is {MAX_NODE_LABELS:,}. Merge rare labels, or give measurements as node attributes."
        )
    return tuple(tuple(values.tolist()) for values in distinct)


def _finite_attributes(raw: RawGraphs) -> Any:
    values, largest = batches.stored_arrays(raw.attributes)[0], np.finfo(np.float32).max
    if values.size and not -largest <= values.min() <= values.max() <= largest:
        entry = tuple(np.argwhere(~(np.abs(values) <= largest))[0])
        is_sparse = scipy.sparse.issparse(raw.attributes)
        node = raw.attributes.tocoo().row[entry] if is_sparse else entry[0]
        raise InputError(
            f"{raw.source}: {raw.describe_example(node)} has the feature {values[entry]}, which "
            "is not finite in float32. Replace it."
        )
    return raw.attributes


def _needs_double_precision(attributes: Any) -> bool:
    """Whether float32 would round some column by over 1e-5 of its spread, as a time stamp."""
    if np.can_cast(attributes.dtype, np.float32):
        return False
    columns = np.arange(attributes.shape[1])
    if is_sparse := scipy.sparse.issparse(attributes):
        # In the other columns most values are 0, which is exact.
        columns = np.flatnonzero(2 * np.bincount(attributes.indices) >= attributes.shape[0])
    for index in columns:
        column = attributes[:, [index]].toarray() if is_sparse else attributes[:, index]
        rounding = np.abs(column.astype(np.float32) - column)
        if rounding.any() and np.ptp(column):
            # Medians, since one stray value would hide the spread of the others.
            distances = np.abs(column - np.median(column))
            if np.median(rounding[rounding > 0]) > 1e-5 * np.median(distances[distances > 0]):
                return True
    return False


def _degree_features(degrees: np.ndarray, unit_degree: int) -> np.ndarray:
    level = np.log1p(degrees) / np.log1p(unit_degree)
    return (np.stack([np.ones_like(level), level], axis=1) / np.sqrt(2)).astype(np.float32)


def numbered_attributes(num_columns: int) -> tuple[str, ...]:
    """Names for the attribute columns of a file."""
    return tuple(f"attribute {column + 1}" for column in range(num_columns))
