"""From and to networkx."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jraph
import numpy as np

from mfgnn.errors import InputError
from mfgnn.graphs.arrays import read_arrays, stack_rows
from mfgnn.graphs.batches import starts
from mfgnn.graphs.raw import RawGraphs, notice
from mfgnn.graphs.schema import Symbol, listing
from mfgnn.graphs.targets import symbols

FEATURES, LABEL = "features", "label"
SOURCE = "The list of networkx graphs"


def read_networkx(
    graphs: Any, labels: Any, features: str | Sequence[str], node_labels: str | Sequence[str]
) -> RawGraphs:
    """See `GraphDataset.from_networkx`."""
    graphs = [graphs] if hasattr(graphs, "is_directed") else list(graphs)
    edges = [_edges(graph, number) for number, graph in enumerate(graphs)]
    if labels is None and any(LABEL in graph.graph for graph in graphs):
        labels = LABEL
    if isinstance(labels, str):
        labels = [_get(graph.graph, labels, f"Graph {n}") for n, graph in enumerate(graphs)]
    raw = read_arrays(None, edges, map(len, graphs), None, None, labels, source=SOURCE)

    features = [features] if isinstance(features, str) else list(features)
    node_labels = [node_labels] if isinstance(node_labels, str) else list(node_labels)
    if not features and not node_labels:
        present = _names(values for graph in graphs for values in graph.nodes.values())
        if FEATURES in present:
            features = [FEATURES]
        elif present:
            notice(
                f"The node attributes {listing(present)} are left out. To use them, name them in "
                "features= or node_labels=."
            )
    blocks = {
        name: stack_rows(_column(graphs, name), f"attributes {name!r}", np.float64)[0]
        for name in features
    }
    categories = [
        symbols(stack_rows(_column(graphs, name), f"labels {name!r}", object)[0], "Node labels")
        for name in node_labels
    ]
    names = [
        name if block.shape[1] == 1 else f"{name}[{column}]"
        for name, block in blocks.items()
        for column in range(block.shape[1])
    ]
    return dataclasses.replace(
        raw,
        attributes=np.hstack(list(blocks.values())) if blocks else None,
        # Exported features may have been any columns, so they come back unnamed.
        attribute_names=() if features == [FEATURES] else tuple(names),
        node_labels=tuple(column for block in categories for column in block.T),
        edge_values=_weights(graphs),
    )


def write_networkx(graphs: jraph.GraphsTuple, labels: list[Symbol] | None) -> list[Any]:
    """See `GraphDataset.to_networkx`."""
    import networkx

    features = np.split(graphs.nodes.copy(), starts(graphs.n_node)[1:])
    shift = np.repeat(starts(graphs.n_node), graphs.n_edge)
    ends = np.stack([graphs.senders - shift, graphs.receivers - shift], axis=1)
    converted = []
    for number, pairs in enumerate(np.split(ends, starts(graphs.n_edge)[1:])):
        graph = networkx.Graph(**({} if labels is None else {LABEL: labels[number]}))
        graph.add_nodes_from((node, {FEATURES: row}) for node, row in enumerate(features[number]))
        graph.add_edges_from(pairs.tolist())
        converted.append(graph)
    return converted


def _edges(graph: Any, number: int) -> list[tuple[int, int]]:
    if not hasattr(graph, "is_directed"):
        raise InputError(f"Graph {number} is a {type(graph).__name__}, not a networkx graph.")
    if graph.is_directed():
        raise InputError(
            f"Graph {number} is directed, and the models take undirected graphs. Drop the "
            "directions with graph.to_undirected()."
        )
    index = {node: position for position, node in enumerate(graph)}
    return [(index[first], index[second]) for first, second in graph.edges()]


def _column(graphs: list[Any], name: str) -> list[list[Any]]:
    return [
        [_get(values, name, f"Node {node!r} of graph {n}") for node, values in graph.nodes.items()]
        for n, graph in enumerate(graphs)
    ]


def _get(values: dict[str, Any], name: str, owner: str) -> Any:
    if name not in values:
        raise InputError(f"{owner} has no attribute {name!r}. It has {listing(values) or 'none'}.")
    return values[name]


def _names(attributes: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(attributes)))


def _weights(graphs: list[Any]) -> np.ndarray:
    attributes = [values for g in graphs for u, v, values in g.edges(data=True) if u != v]
    if others := [name for name in _names(attributes) if name != "weight"]:
        notice(f"The models do not use edge attributes, so {listing(others)} are left out.")
    return np.array([values.get("weight", 1) for values in attributes], object).reshape(-1, 1)
