"""Conversion from and to networkx."""

import dataclasses
import itertools
import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jraph
import numpy as np
import scipy.sparse

from mfgnn.errors import InputError, warn
from mfgnn.graphs import batches
from mfgnn.graphs.preprocessing import NODE_TASK_ADVICE
from mfgnn.graphs.raw import RawGraphs
from mfgnn.graphs.readers.arrays import per_graph, read_arrays, stack_rows
from mfgnn.graphs.schema import format_values
from mfgnn.graphs.targets import as_symbols

_FEATURES, _LABEL, _WEIGHT = "features", "label", "weight"
# The attributes of each node, or of each edge, of one graph.
_Items = list[tuple[Any, dict[str, Any]]]


class Names(NamedTuple):
    """The names of the node and edge attributes to use."""

    features: list[Any]
    node_labels: list[Any]
    edge_features: list[Any]
    edge_labels: list[Any]

    @classmethod
    def of(cls, *given: Any) -> "Names":
        """The names, from one name, several or None for each field."""
        return cls(*map(_as_name_list, given, cls._fields))


def read_graphs(graphs: Any, labels: Any, names: Names) -> RawGraphs:
    """See `GraphDataset.from_networkx`."""
    graphs = [graphs] if hasattr(graphs, "is_directed") else per_graph(graphs, "the graphs")
    for number, graph in enumerate(graphs):
        if not hasattr(graph, "is_directed"):
            raise InputError(f"Graph {number} is a {type(graph).__name__}, not a networkx graph.")
    if labels is None and any(_LABEL in graph.graph for graph in graphs):
        labels = _LABEL
    if isinstance(labels, str):
        labels = [_graph_label(graph, labels, number) for number, graph in enumerate(graphs)]
    return _read(graphs, labels, names, node_task=False)


def read_nodes(graph: Any, labels: Any, names: Names) -> RawGraphs:
    """See `NodeDataset.from_networkx`."""
    if not hasattr(graph, "is_directed"):
        raise InputError(f"A node task takes one networkx graph, not a {type(graph).__name__}.")
    nodes = _nodes(graph)
    present, inputs = _all_keys([nodes]), names.features + names.node_labels
    if labels is None and _LABEL in present and _LABEL not in inputs:
        labels = _LABEL
    predicted = labels if isinstance(labels, str) else None
    if predicted is not None:
        if predicted not in present:
            raise InputError(
                f"No node has the attribute {predicted!r}. They have "
                f"{format_values(present) or 'none'}."
            )
        if predicted in inputs:
            raise InputError(f"The attribute {predicted!r} cannot be both the label and a feature.")
        labels = _fill_rows([values.get(predicted) for _, values in nodes])
    elif isinstance(labels, Mapping):
        if unknown := [node for node in labels if node not in graph]:
            raise InputError(f"labels names nodes that the graph lacks: {format_values(unknown)}.")
        labels = _fill_rows([labels.get(node) for node in graph])
    raw = _read([graph], labels, names, node_task=True, predicted=predicted)
    return dataclasses.replace(raw, ids=_as_ids(list(graph)))


def write_graphs(graphs: jraph.GraphsTuple, labels: list[Any] | None) -> list[Any]:
    """See `GraphDataset.to_networkx`."""
    import networkx

    first_node = batches.offsets(graphs.n_node)
    shift = np.repeat(first_node, graphs.n_edge)
    senders, receivers = (graphs.senders - shift).tolist(), (graphs.receivers - shift).tolist()
    edges = zip(senders, receivers, _edge_attributes(graphs), strict=False)
    rows, converted = iter(graphs.nodes.copy()), []
    for number, (size, num_entries) in enumerate(zip(graphs.n_node, graphs.n_edge, strict=True)):
        graph = networkx.Graph(**({} if labels is None else {_LABEL: labels[number]}))
        graph.add_nodes_from((node, {_FEATURES: next(rows)}) for node in range(size))
        graph.add_edges_from(e for e in itertools.islice(edges, num_entries) if e[0] < e[1])
        converted.append(graph)
    return converted


def write_nodes(graphs: jraph.GraphsTuple, nodes: np.ndarray, labels: np.ndarray) -> Any:
    """See `NodeDataset.to_networkx`."""
    [graph] = write_graphs(graphs, None)
    for node, label in zip(nodes.tolist(), labels.tolist(), strict=True):
        graph.nodes[node][_LABEL] = label
    return graph


def _edge_attributes(graphs: jraph.GraphsTuple) -> Iterable[dict[str, Any]]:
    columns = {}
    if (weights := batches.edge_weights(graphs)) is not None:
        columns[_WEIGHT] = weights.tolist()
    if (features := batches.edge_features(graphs)) is not None:
        columns[_FEATURES] = features.copy()
    return (
        {name: values[entry] for name, values in columns.items()} for entry in itertools.count()
    )


def _read(
    graphs: list[Any], labels: Any, names: Names, *, node_task: bool, predicted: str | None = None
) -> RawGraphs:
    directed = any(graph.is_directed() for graph in graphs)
    edges = [_edges(graph, both_directions=directed) for graph in graphs]
    raw = read_arrays(
        edges=map(_numbered_pairs, graphs, edges),
        num_nodes=map(len, graphs),
        labels=labels,
        source="The networkx graph" if node_task else "The list of networkx graphs",
        node_task=node_task,
    )
    raw = _with_edge_attributes(dataclasses.replace(raw, directed=directed), edges, names)
    return _with_node_attributes(raw, [_nodes(graph) for graph in graphs], names, predicted)


def _with_node_attributes(
    raw: RawGraphs, nodes: list[_Items], names: Names, predicted: str | None
) -> RawGraphs:
    features = names.features
    if not features and not names.node_labels:
        present = [name for name in _all_keys(nodes) if name != predicted]
        if _FEATURES in present:
            features = [_FEATURES]
        elif present:
            warn(
                f"The node attributes {format_values(present)} are left out. To use them, name "
                "them in features= or node_labels=."
            )
    blocks = {name: _stack(raw, nodes, "Node", name, float) for name in features}
    columns = [
        name if block.shape[1] == 1 else f"{name}[{column}]"
        for name, block in blocks.items()
        for column in range(block.shape[1])
    ]
    return dataclasses.replace(
        raw,
        attributes=_side_by_side(list(blocks.values())),
        # Exported features may have been any columns, so they come back unnamed.
        attribute_names=() if features == [_FEATURES] else tuple(columns),
        node_labels=_label_columns(raw, nodes, "Node", names.node_labels),
    )


def _with_edge_attributes(raw: RawGraphs, edges: list[_Items], names: Names) -> RawGraphs:
    features, listed = names.edge_features, list(itertools.chain.from_iterable(edges))
    if not listed:
        return raw
    if not features and not names.edge_labels:
        present = [name for name in _all_keys(edges) if name != _WEIGHT]
        if _FEATURES in present and _are_uniform([values.get(_FEATURES) for _, values in listed]):
            features = [_FEATURES]
        elif present:
            warn(
                f"The built-in networks do not use edge attributes, so {format_values(present)} "
                "are left out. To keep them, name them in edge_features= or edge_labels=."
            )
    return dataclasses.replace(
        raw,
        edge_weights=np.array([_weight(values) for _, values in listed]),
        edge_attributes=_side_by_side([_stack(raw, edges, "Edge", n, float) for n in features]),
        edge_labels=_label_columns(raw, edges, "Edge", names.edge_labels),
    )


def _nodes(graph: Any) -> _Items:
    """The nodes and their attributes. networkx stores the defaults of a GraphML file separately."""
    default = graph.graph.get("node_default", {})
    return [(node, default | values) for node, values in graph.nodes.items()]


def _edges(graph: Any, *, both_directions: bool) -> _Items:
    """The edges other than self-loops, and their attributes."""
    if both_directions and not graph.is_directed():
        graph = graph.to_directed(as_view=True)
    default = graph.graph.get("edge_default", {})
    return [((u, v), default | values) for u, v, values in graph.edges(data=True) if u != v]


def _numbered_pairs(graph: Any, edges: _Items) -> list[tuple[int, int]]:
    index = {node: position for position, node in enumerate(graph)}
    return [(index[u], index[v]) for (u, v), _ in edges]


def _weight(attributes: dict[str, Any]) -> float:
    """The weight of an edge, or NaN if it is not one number."""
    weight = attributes.get(_WEIGHT, 1)
    if isinstance(weight, numbers.Real):
        return float(weight)
    try:
        value = np.asarray(weight).item()
        return np.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        return np.nan


def _graph_label(graph: Any, name: str, number: int) -> Any:
    if name in graph.graph:
        return graph.graph[name]
    on_nodes = f" Its nodes have. {NODE_TASK_ADVICE}" if name in _all_keys([_nodes(graph)]) else ""
    raise InputError(_lacks(f"Graph {number}", name, graph.graph) + on_nodes)


def _fill_rows(labels: list[Any]) -> list[Any]:
    """The labels, with a whole row of None for a node that lacks its several targets."""
    width = next((len(label) for label in labels if np.ndim(label)), None)
    return [[None] * width if width and label is None else label for label in labels]


def _as_ids(nodes: list[Hashable]) -> np.ndarray:
    kinds = set(map(type, nodes))
    return np.array(nodes) if kinds in ({int}, {str}) else np.fromiter(nodes, object, len(nodes))


def _as_name_list(names: Any, argument: str) -> list[Any]:
    if names is None:
        return []
    listed = [names] if isinstance(names, str) or not np.iterable(names) else list(names)
    if not all(isinstance(name, Hashable) for name in listed):
        kind = "edge" if argument.startswith("edge") else "node"
        raise InputError(
            f"{argument} takes the names of {kind} attributes, not their values. Set those with "
            f"networkx.set_{kind}_attributes, or use from_arrays."
        )
    return listed


def _stack(raw: RawGraphs, graphs: list[_Items], kind: str, name: str, dtype: type) -> Any:
    """One attribute of all nodes or all edges, with a row for each."""
    arrays = []
    for number, items in enumerate(graphs):
        for key, values in items:
            if name not in values:
                of = "" if raw.node_task else f" of graph {number}"
                raise InputError(_lacks(f"{kind} {key!r}{of}", name, values))
        rows = [values[name] for _, values in items]
        arrays.append(_stack_sparse(rows, name) if any(map(scipy.sparse.issparse, rows)) else rows)
    what = f"{'edge ' * (kind == 'Edge')}{'labels' if dtype is object else 'attributes'} {name!r}"
    return stack_rows(arrays, what, dtype, raw.node_task)[0]


def _stack_sparse(rows: list[Any], name: str) -> Any:
    try:
        return scipy.sparse.vstack([row.reshape(1, -1) for row in rows], "csr")
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"The attributes {name!r} are not all sparse rows of one length."
        ) from None


def _label_columns(
    raw: RawGraphs, graphs: list[_Items], kind: str, names: list[Any]
) -> tuple[np.ndarray, ...]:
    blocks = [
        as_symbols(_stack(raw, graphs, kind, name, object), f"{kind} labels") for name in names
    ]
    return tuple(column for block in blocks for column in block.T)


def _side_by_side(blocks: list[Any]) -> Any:
    if any(map(scipy.sparse.issparse, blocks)):
        return scipy.sparse.hstack(list(map(scipy.sparse.csr_array, blocks)), "csr")
    return np.hstack(blocks) if blocks else None


def _are_uniform(rows: list[Any]) -> bool:
    """Whether the values are all numbers, or all vectors of numbers of one length."""
    try:
        block = np.asarray(rows)
    except ValueError:
        return False
    return block.dtype.kind in "biuf" and block.ndim <= 2 and block.size > 0


def _lacks(owner: str, name: str, values: dict[str, Any]) -> str:
    return f"{owner} has no attribute {name!r}. It has {format_values(values) or 'none'}."


def _all_keys(graphs: list[_Items]) -> list[str]:
    return list(dict.fromkeys(name for items in graphs for _, values in items for name in values))
