"""Raw graphs from PyTorch Geometric objects, without importing torch."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mfgnn.errors import InputError
from mfgnn.graphs.arrays import all_or_none, read_arrays, single_targets, with_edge_values
from mfgnn.graphs.raw import RawGraphs


def read_pyg(graphs: Iterable[Any], labels: Any) -> RawGraphs:
    """See `GraphDataset.from_pyg`."""
    if hasattr(graphs, "to_data_list"):
        graphs = graphs.to_data_list()
    single = hasattr(graphs, "num_nodes") and hasattr(graphs, "keys")
    items: list[Any] = [graphs] if single else list(graphs)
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
    raw = read_arrays(
        None,
        [[] if ends is None else np.transpose(ends) for ends in field("edge_index")],
        all_or_none(field("num_nodes"), "num_nodes") if features is None else None,
        features,
        None,
        single_targets(all_or_none(field("y"), "y")) if labels is None else labels,
        source="The list of Data",
    )
    weighted = with_edge_values(raw, field("edge_weight"))
    if weighted.edge_values is not None and np.any(weighted.edge_values != 1):
        return weighted
    return with_edge_values(raw, field("edge_attr"))
