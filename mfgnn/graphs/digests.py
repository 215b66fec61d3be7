"""A 64-bit hash of each example, by which it is recognised in other data. Models store them."""

import jraph
import numpy as np
import scipy.sparse

from mfgnn.graphs import batches
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.nodes import NodeDataset

# Graphs that differ only beyond this depth are alike to a network of as many hops.
_ROUNDS = 8


def example_digests(data: Dataset) -> np.ndarray:
    """Of a graph, its features, edges and weights. Of a node, its id and its graph.

    That of a graph is its Weisfeiler–Lehman hash, which does not depend on the order of the nodes.
    """
    if not isinstance(data, NodeDataset):
        return _graph_digests(data.graphs, _ROUNDS)
    ids = np.asarray(data.ids, str)
    return combine(_graph_digests(data.graphs, 1), _row_digests(ids[:, None]))


def _graph_digests(graphs: jraph.GraphsTuple, rounds: int) -> np.ndarray:
    colours, weights = _row_digests(graphs.nodes), batches.weights_or_ones(graphs).view(np.uint32)
    degrees = np.bincount(graphs.senders, minlength=len(colours))
    for _ in range(rounds):
        messages = _mix(colours[graphs.receivers] + weights)
        colours = combine(colours, _sums_of_runs(messages, degrees))
    return _sums_of_runs(colours, graphs.n_node)


def _row_digests(rows: np.ndarray | scipy.sparse.csr_array) -> np.ndarray:
    if not isinstance(rows, np.ndarray):
        entries = combine(_row_digests(rows.data[:, None]), rows.indices)
        return _sums_of_runs(entries, np.diff(rows.indptr))
    words = np.ascontiguousarray(rows).view(np.uint32)
    factors = _mix(np.arange(words.shape[1], dtype=np.uint64))
    return _mix(np.einsum("ij,j->i", words, factors, dtype=np.uint64))


def occur_in(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each is among the others."""
    # NumPy's other method overflows on large unsigned integers.
    return np.isin(digests, others, kind="sort")


def combine(digests: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The hash of each pair."""
    return _mix(_mix(digests) + numbers.astype(np.uint64))


def _mix(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    values = values + 0x9E3779B97F4A7C15
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values = (values ^ values >> shift) * factor
    return values ^ values >> 31


def _sums_of_runs(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Modulo 2⁶⁴, which makes them exact in any order."""
    totals = np.insert(values.cumsum(), 0, 0)
    return np.diff(totals[np.insert(sizes.cumsum(), 0, 0)])
