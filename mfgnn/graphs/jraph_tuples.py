"""Raw graphs from jraph batches, padded or not."""

from typing import Any

import jraph
import numpy as np

from mfgnn.errors import InputError
from mfgnn.graphs.arrays import all_or_none, read_arrays, single_targets, with_edge_values
from mfgnn.graphs.raw import RawGraphs


def read_jraph(graphs: Any, labels: Any, padded: bool | None) -> RawGraphs:
    """See `GraphDataset.from_jraph`."""
    given = [graphs] if isinstance(graphs, jraph.GraphsTuple) else list(graphs)
    real = [_real_graphs(batch, padded) for batch in given]
    singles = [graph for batch in real for graph in jraph.unbatch_np(batch)]
    if labels is None:
        labels = single_targets(all_or_none([graph.globals for graph in singles], "globals"))
    raw = read_arrays(
        None,
        [np.stack([graph.senders, graph.receivers], axis=1) for graph in singles],
        [graph.n_node[0] for graph in singles],
        all_or_none([graph.nodes for graph in singles], "node features"),
        None,
        labels,
        source="The jraph batch",
    )
    return with_edge_values(raw, [batch.edges for batch in real])


def _real_graphs(batch: Any, padded: bool | None) -> jraph.GraphsTuple:
    """The batch in NumPy arrays, without its padding."""
    if not isinstance(batch, jraph.GraphsTuple):
        raise InputError(f"from_jraph takes jraph.GraphsTuple, not {type(batch).__name__}.")
    for name, value in batch._asdict().items():
        if isinstance(value, dict):
            raise InputError(f"The {name} are a dict. Choose one array with _replace({name}=...).")
    # A copy, since jraph's unbatching shifts the edges in place.
    batch = jraph.GraphsTuple(*(None if value is None else np.array(value) for value in batch))
    if batch.senders is None:
        batch = batch._replace(senders=np.zeros(0, int), receivers=np.zeros(0, int))
    num_nodes, num_edges = batch.n_node.sum(), batch.n_edge.sum()
    if {len(batch.senders), len(batch.receivers)} != {num_edges} or (
        batch.nodes is not None and len(batch.nodes) != num_nodes
    ):
        raise InputError("n_node and n_edge do not add up to the nodes and edges of the batch.")
    # jraph pads with one graph that takes all spare nodes and edges, then with empty graphs.
    last = np.flatnonzero(batch.n_node).max(initial=0)
    node, edge = batch.n_node[:last].sum(), batch.n_edge[:last].sum()
    if padded is None:
        padded = last > 0 and _is_padding(batch, last, node, edge)
    if not padded:
        return batch
    stops = (node, edge, edge, edge, last, last, last)
    return jraph.GraphsTuple(
        *(None if array is None else array[:stop] for array, stop in zip(batch, stops, strict=True))
    )


def _is_padding(batch: jraph.GraphsTuple, graph: int, node: int, edge: int) -> bool:
    loops = np.concatenate([batch.senders[edge:], batch.receivers[edge:]])
    values = [(batch.nodes, node), (batch.edges, edge), (batch.globals, graph)]
    if np.any(loops != node) or any(a is not None and np.any(a[start:]) for a, start in values):
        return False
    if batch.nodes is None and not loops.size and graph == len(batch.n_node) - 1:
        raise InputError(
            "The last graph has neither features nor edges, so it may be padding or a real graph. "
            "Say which with padded=True or padded=False."
        )
    return True
