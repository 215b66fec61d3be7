"""Reads graphs from arrays. The converters reduce their input to these."""

import dataclasses
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from mfgnn.arguments import count
from mfgnn.errors import InputError, warn
from mfgnn.graphs.batches import offsets
from mfgnn.graphs.raw import RawGraphs
from mfgnn.graphs.schema import Schema
from mfgnn.graphs.targets import as_symbols, column_names

Categorical = bool | Sequence[int] | None
# The schema's name for a categorical column of an array.
_COLUMN = "column {}"


def read_arrays(
    *,
    adjacency: Iterable[Any] | None = None,
    edges: Iterable[Any] | None = None,
    num_nodes: Iterable[int] | None = None,
    weights: Iterable[Any] | None = None,
    edge_features: Iterable[Any] | None = None,
    features: Iterable[Any] | None = None,
    node_labels: Iterable[Any] | None = None,
    labels: Any = None,
    source: str = "The input",
    node_task: bool = False,
) -> RawGraphs:
    """See `GraphDataset.from_arrays`. For a node task every list holds one entry."""
    if (adjacency is None) == (edges is None):
        each = "" if node_task else ", with one array for each graph"
        raise InputError(f"Give either adjacency or edges{each}.")
    sizes: dict[str, list[int]] = {}
    if adjacency is not None:
        if weights is not None or edge_features is not None:
            raise InputError(
                "weights and edge_features go with edges. The entries of an adjacency matrix are "
                "its weights."
            )
        entries = [_adjacency_entries(*item) for item in _named(adjacency, "adjacency", node_task)]
        sizes["adjacency"] = [size for size, _, _ in entries]
        pairs, weights = [ends for _, ends, _ in entries], [values for _, _, values in entries]
    else:
        pairs = [_edge_pairs(*item) for item in _named(edges, "edges", node_task)]
    if not pairs:
        raise InputError(f"{source} holds no graph.")
    if num_nodes is not None:
        if not np.iterable(num_nodes):
            raise InputError(f"num_nodes needs one size for each graph, not only {num_nodes!r}.")
        sizes["num_nodes"] = [count("num_nodes", size, least=0) for size in num_nodes]
    attributes = categories = None
    if features is not None:
        attributes, sizes["features"] = stack_rows(features, "features", float, node_task)
    if node_labels is not None:
        categories, sizes["node_labels"] = stack_rows(node_labels, "node labels", object, node_task)
    n_node = _check_sizes(sizes, len(pairs), node_task)
    edge_list = _global_edges(pairs, n_node, node_task)
    edge_weights = _per_edge(weights, "weights", pairs, node_task)
    if edge_weights is not None and edge_weights.shape[1] > 1:
        raise InputError("Give one weight for each edge, and further columns as edge_features.")
    columns = () if categories is None else categories.T
    return RawGraphs(
        source=source,
        node_task=node_task,
        n_node=n_node,
        senders=edge_list[:, 0],
        receivers=edge_list[:, 1],
        directed=False if adjacency is None else None,
        targets=labels,
        target_names=column_names(labels),
        node_labels=tuple(as_symbols(column, "Node labels") for column in columns),
        attributes=attributes,
        edge_weights=None if edge_weights is None else edge_weights[:, 0],
        edge_attributes=_per_edge(edge_features, "edge features", pairs, node_task),
    )


def read_node_arrays(*, labels: Any, **arrays: Any) -> RawGraphs:
    """See `NodeDataset.from_arrays`."""
    lists: dict[str, Any] = {name: [value] for name, value in arrays.items() if value is not None}
    has_size = lists.keys() & {"adjacency", "num_nodes", "features", "node_labels"}
    if not has_size and (size := operator.length_hint(labels)):
        lists["num_nodes"] = [size]
    return read_arrays(**lists, labels=labels, node_task=True)


def per_graph(values: Any, what: str) -> list[Any]:
    """An argument that has one entry for each graph, as a list."""
    if isinstance(values, str | os.PathLike) or not np.iterable(values):
        advice = " To read a file, use mfgnn.load." * isinstance(values, str | os.PathLike)
        raise InputError(f"Give {what} as a list, one for each graph, not {values!r:.60}.{advice}")
    return list(values)


def stack_rows(
    arrays: Iterable[Any], what: str, dtype: type, node_task: bool = False
) -> tuple[Any, list[int]]:
    """The rows of all graphs as one matrix, sparse if any is, and how many each graph has."""
    blocks, sizes = [], []
    for values, of in _named(arrays, what, node_task):
        block = _as_block(values, dtype, f"The {what}{of}")
        if block.ndim not in (1, 2) or block.shape[1:] == (0,):
            row, each = "edges" if "edge" in what else "nodes", " Give one array for each graph."
            raise InputError(
                f"The {what}{of} have shape {block.shape}, not ({row}, columns).{each * bool(of)}"
            )
        sizes.append(block.shape[0])
        if sizes[-1]:
            blocks.append(block.reshape(sizes[-1], -1))
            if blocks[-1].shape[1] != blocks[0].shape[1]:
                raise InputError(
                    f"The {what}{of} have {blocks[-1].shape[1]} columns, but those before it have "
                    f"{blocks[0].shape[1]}."
                )
    if len(blocks) == 1:
        return blocks[0], sizes
    if any(map(scipy.sparse.issparse, blocks)):
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, blocks)), "csr"), sizes
    return np.concatenate(blocks or [np.empty((0, 1), dtype)]), sizes


def all_or_none(values: list[Any], what: str) -> list[Any] | None:
    """The values if every graph has one, and None if no graph has."""
    missing = [graph for graph, value in enumerate(values) if value is None]
    if 0 < len(missing) < len(values):
        raise InputError(f"Graph {missing[0]} has no {what}, but other graphs do.")
    return None if missing else values


def stack_targets(values: list[Any] | None) -> list[Any] | None:
    """The one value, or the row of values, in each graph's array of targets."""
    if values is None:
        return None
    rows = [np.ravel(value).tolist() for value in values]
    for graph, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise InputError(
                f"Graph {graph} has {len(row)} targets, but graph 0 has {len(rows[0])}. Fill in "
                "missing ones with NaN."
            )
    return rows


def stack_edge_values(values: list[Any], counts: Iterable[int], source: str) -> np.ndarray | None:
    """The edge values of all graphs, edges × columns, with ones for a graph that has none."""
    blocks = {
        graph: np.reshape(value, (len(np.atleast_1d(value)), -1))
        for graph, value in enumerate(values)
        if value is not None and np.size(value)
    }
    widths = {block.shape[1] for block in blocks.values()}
    if len(widths) > 1:
        raise InputError(f"{source}: the edge attributes differ in their number of columns.")
    if widths == {1}:
        # Ones of the narrowest type leave integer codes integers.
        blocks = {graph: np.ones((size, 1), bool) for graph, size in enumerate(counts)} | blocks
    return np.concatenate(list(blocks.values())) if blocks else None


def with_categorical(
    raw: RawGraphs, features: list[Any] | None, categorical: Categorical, schema: Schema | None
) -> RawGraphs:
    """The graphs with the chosen feature columns as node labels. ``features`` are as given."""
    if categorical is None and schema is not None:
        categorical = _categorical_in_training(raw, schema)
    if categorical is None:
        # Columns of 0 and 1 mean the same either way.
        is_dense = isinstance(raw.attributes, np.ndarray)
        if is_dense and _are_integer_codes(features or [], raw.attributes):
            warn(
                f"{raw.source} has integer node features, which are treated as numerical. If they "
                "are categories, such as atom types, one-hot encode them with categorical=True or "
                "a list of columns. If they are numerical, pass categorical=False."
            )
        return raw
    if categorical is False:
        return raw
    if raw.attributes is None:
        raise InputError(f"{raw.source} has no node features. Leave out the option categorical.")
    width = raw.attributes.shape[1]
    columns = np.arange(width) if categorical is True else np.atleast_1d(categorical)
    if columns.size and (
        columns.dtype.kind not in "iu" or not np.isin(columns, range(width)).all()
    ):
        raise InputError(
            f"categorical must be True, False or a list of column numbers from 0 to {width - 1}, "
            f"not {categorical!r}."
        )
    if scipy.sparse.issparse(raw.attributes):
        raise InputError(f"{raw.source} has sparse node features, which cannot be categorical.")
    chosen = np.isin(np.arange(width), columns)
    return dataclasses.replace(
        raw,
        attributes=None if chosen.all() else raw.attributes[:, ~chosen],
        node_labels=tuple(as_symbols(column, "Node labels") for column in raw.attributes.T[chosen]),
        node_label_columns=tuple(map(_COLUMN.format, np.flatnonzero(chosen))),
    )


def _categorical_in_training(raw: RawGraphs, schema: Schema) -> Categorical:
    """The columns that the schema encodes as categories, unless these are encoded already."""
    width = len(schema.attributes) + len(schema.node_labels)
    if not schema.node_labels or np.shape(raw.attributes)[1:] != (width,):
        return False
    if not schema.attributes:
        return True
    return [i for i in range(width) if _COLUMN.format(i) in schema.node_label_columns] or False


def _are_integer_codes(given: list[Any], stacked: np.ndarray) -> bool:
    is_integer = all(np.asarray(rows).dtype.kind in "iu" for rows in given if len(rows))
    return is_integer and not np.isin(stacked, (0, 1)).all()


def _named(values: Any, what: str, node_task: bool) -> Iterator[tuple[Any, str]]:
    """Each graph's entry, and the words that name the graph in a message."""
    for graph, value in enumerate(per_graph(values, what)):
        yield value, "" if node_task else f" of graph {graph}"


def _as_block(values: Any, dtype: type, what: str) -> Any:
    if dtype is float and scipy.sparse.issparse(values):
        return values
    # A float64 copy of float32 features would triple their memory.
    is_float32 = dtype is float and getattr(values, "dtype", None) is np.dtype(np.float32)
    try:
        return np.asarray(values, None if is_float32 else dtype)
    except (TypeError, ValueError):
        advice = "" if "edge" in what or "weights" in what else " Give categories as node_labels."
        raise InputError(f"{what} are not rows of numbers of one length.{advice}") from None


def _adjacency_entries(matrix: Any, of: str) -> tuple[int, np.ndarray, np.ndarray]:
    """The size of an adjacency matrix, and the positions and values of its non-zero entries."""
    dense = not hasattr(matrix, "tocoo")
    matrix = np.asarray(matrix) if dense else matrix.tocoo()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(
            f"The adjacency matrix{of} has shape {matrix.shape}. Give one square "
            f"matrix{' for each graph' * bool(of)}."
        )
    rows, columns = matrix.nonzero()
    values = matrix[rows, columns] if dense else matrix.data[matrix.data != 0]
    return matrix.shape[0], np.stack([rows, columns], axis=1), values


def _edge_pairs(edges: Any, of: str) -> np.ndarray:
    is_integer = isinstance(edges, np.ndarray) and edges.dtype.kind == "i"
    try:
        edge_list = np.asarray(edges, None if is_integer else np.float64)
    except (TypeError, ValueError):
        raise InputError(f"The edges{of} must be pairs of node numbers.") from None
    if not edge_list.size:
        return np.empty((0, 2), np.int64)
    if edge_list.ndim != 2 or edge_list.shape[1] != 2:
        transposed = edge_list.ndim == 2 and len(edge_list) == 2
        advice = " If this is an edge_index, transpose it." if transposed else ""
        raise InputError(
            f"The edges{of} have shape {edge_list.shape}, not (edges, 2). Give one array of node "
            f"pairs{' for each graph' * bool(of)}, without weights: those go in weights=.{advice}"
        )
    if is_integer:
        return edge_list
    if not np.all((edge_list == np.rint(edge_list)) & (np.abs(edge_list) < 2**53)):
        raise InputError(f"The edges{of} must be pairs of integer node numbers.")
    return edge_list.astype(np.int64)


def _per_edge(
    arrays: Iterable[Any] | None, what: str, pairs: list[np.ndarray], node_task: bool
) -> np.ndarray | None:
    """The values of all edges, edges × columns, if each graph has one row for each edge."""
    if arrays is None:
        return None
    values, sizes = stack_rows(arrays, what, float, node_task)
    if len(sizes) != len(pairs):
        raise InputError(f"There are {len(pairs):,} graphs, but {what} for {len(sizes):,}.")
    for graph, (size, ends) in enumerate(zip(sizes, pairs, strict=True)):
        if size != len(ends):
            raise InputError(
                f"{_subject(graph, node_task)} has {len(ends):,} edges, but {size:,} {what}."
            )
    return values.toarray() if scipy.sparse.issparse(values) else values


def _subject(graph: int, node_task: bool) -> str:
    return "The graph" if node_task else f"Graph {graph}"


def _check_sizes(sizes: dict[str, list[int]], num_graphs: int, node_task: bool) -> np.ndarray:
    """The number of nodes in each graph, on which all the arguments must agree."""
    if not sizes:
        raise InputError("Edges alone do not show isolated nodes. Give num_nodes or features too.")
    first, n_node = next(iter(sizes.items()))
    for name, other in sizes.items():
        if len(other) != num_graphs:
            raise InputError(f"There are {num_graphs:,} graphs, but {name} has {len(other):,}.")
        if (differ := np.flatnonzero(np.not_equal(n_node, other))).size:
            graph = differ[0]
            raise InputError(
                f"{_subject(graph, node_task)} has {n_node[graph]} nodes by its {first}, but "
                f"{other[graph]} by its {name}."
            )
    return np.array(n_node)


def _global_edges(pairs: list[np.ndarray], n_node: np.ndarray, node_task: bool) -> np.ndarray:
    """All edges, with the nodes numbered across the graphs."""
    if len(pairs) == 1:
        edge_list, graph = pairs[0], np.zeros(1, int)
    else:
        edge_list = np.concatenate(pairs)
        graph = np.repeat(np.arange(len(pairs)), [len(block) for block in pairs])
    if (outside := np.argwhere((edge_list < 0) | (edge_list >= n_node[graph, None]))).size:
        edge, side = outside[0]
        owner = int(graph.take(edge, mode="clip"))
        raise InputError(
            f"{_subject(owner, node_task)} has an edge to node {edge_list[edge, side]}, which "
            f"does not exist: its {n_node[owner]} nodes are numbered from 0."
        )
    return edge_list if len(pairs) == 1 else edge_list + offsets(n_node)[graph, None]
