"""Raw graphs from PyTorch Geometric objects, without importing torch."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mfgnn.errors import InputError
from mfgnn.graphs.arrays import (
    Categorical,
    all_or_none,
    per_graph,
    read_arrays,
    single_targets,
    with_categories,
    with_edge_values,
)
from mfgnn.graphs.raw import RawGraphs


def read_pyg(graphs: Iterable[Any], labels: Any, categorical: Categorical, like: Any) -> RawGraphs:
    """See `GraphDataset.from_pyg`."""
    if hasattr(graphs, "to_data_list"):
        graphs = graphs.to_data_list()
    single = hasattr(graphs, "num_nodes") and hasattr(graphs, "keys")
    items: list[Any] = [graphs] if single else per_graph(graphs, "the Data objects")
    if not all(hasattr(item, "edge_index") for item in items):
        raise InputError("from_pyg takes a list of Data objects, each with an edge_index.")

    def field(name: str) -> list[Any]:
        values: list[Any] = [getattr(item, name, None) for item in items]
        return [v.detach().cpu().numpy() if hasattr(v, "detach") else v for v in values]

    for item in items:
        if item.edge_index is None and (hasattr(item, "adj_t") or hasattr(item, "adj")):
            raise InputError(
                "from_pyg reads edge_index, and these graphs have an adjacency matrix in its "
                "place. Leave out the transform ToSparseTensor or ToDense."
            )
    features = all_or_none(field("x"), "x")
    given = zip(field("edge_index"), field("edge_weight"), strict=True)
    edges = [_edges(index, weights, graph) for graph, (index, weights) in enumerate(given)]
    raw = read_arrays(
        None,
        [pairs for pairs, _ in edges],
        all_or_none(field("num_nodes"), "num_nodes") if features is None else None,
        features,
        None,
        single_targets(all_or_none(field("y"), "y")) if labels is None else labels,
        source="The list of Data",
    )
    raw = with_categories(raw, features, categorical, like)
    weighted = with_edge_values(raw, [weights for _, weights in edges])
    if weighted.edge_values is not None and np.any(weighted.edge_values != 1):
        return weighted
    return with_edge_values(raw, field("edge_attr"))


def _edges(index: Any, weights: Any, graph: int) -> tuple[np.ndarray, np.ndarray | None]:
    """The node pairs of a graph without those of weight zero, and the weights of all but loops."""
    index = np.asarray([] if index is None else index, None if hasattr(index, "shape") else object)
    if not index.size:
        return np.empty((0, 2), int), None
    if index.ndim != 2 or len(index) != 2:
        transposed = index.shape[1:] == (2,)
        advice = "Transpose it: edge_index.t()" if transposed else "Give a row for each end"
        raise InputError(
            f"The edge_index of graph {graph} has shape {index.shape}, not (2, edges). {advice}."
        )
    if weights is None:
        return index.T, None
    weights = np.ravel(weights)
    if len(weights) != index.shape[1]:
        raise InputError(
            f"Graph {graph} has {index.shape[1]:,} edges, but {len(weights):,} values in "
            "edge_weight. Give one weight for each edge, and attributes as edge_attr."
        )
    present = weights != 0
    return index.T[present], weights[present & (index[0] != index[1])]
