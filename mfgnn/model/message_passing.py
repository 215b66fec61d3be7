"""Aggregation over neighbours and pooling over graphs, for users' neurons.

XLA adds up segments one number at a time on a CPU, and by atomic additions on a GPU. So an
embedding brings a table of each node's neighbours, with which `aggregate` only gathers, in the
prediction and in the pullback. Without it, a CPU's force takes 1.3 to 1.7 times as long.

References:
    Bell and Garland, Implementing sparse matrix-vector multiplication on throughput-oriented
    processors, SC, 2009. The table is their hybrid of the ELLPACK and coordinate formats.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from mfgnn.arguments import choose
from mfgnn.arrays import Tensor, pytree
from mfgnn.compilation import padded_size
from mfgnn.errors import InputError
from mfgnn.graphs.batches import edge_weights

_REDUCTIONS = ("sum", "mean", "max")
# An edge outside the table costs about as much as this many entries in it.
_SCATTER_COST = 5
# Each row of the table is compiled by itself.
_MAX_DEGREE = 16


def aggregate(values: jax.Array, graphs: jraph.GraphsTuple, reduction: str = "sum") -> jax.Array:
    """Combines, at each node, the values of the nodes that send it an edge.

    It takes any ``jraph.GraphsTuple``. On the batch that a `Neuron` is given, a sum or a mean is
    faster on a CPU than ``jraph.segment_sum``.

    Args:
        values: One row for each node, of any shape.
        graphs: The batch.
        reduction: ``"sum"`` or ``"mean"``, both weighted by ``graphs.edges["weights"]`` if the
            batch has them, or ``"max"``.

    Returns:
        An array of the same shape, with zero at a node without neighbours. The rows of padding
        nodes are finite, and otherwise unspecified.

    Examples:
        >>> def apply(params, graphs):  # one layer of a graph isomorphism network
        ...     hidden = graphs.nodes + mf.aggregate(graphs.nodes, graphs)
        ...     return mf.pool(jnp.tanh(hidden @ params), graphs)
        >>> graphs = mf.CorePeriphery().sample(jax.random.key(0), 8).to_jraph()
        >>> apply(jnp.ones(3), graphs).shape
        (8,)
    """
    values, reduction = _node_values(values, graphs), choose("reduction", reduction, _REDUCTIONS)
    senders, receivers, weights = graphs.senders, graphs.receivers, edge_weights(graphs)
    if reduction == "max":
        return _segment_max(values[senders], receivers, len(values))

    def total(values: jax.Array) -> jax.Array:
        if table := _table_of(graphs):
            return table.multiply(values)
        messages = values[senders] if weights is None else _scaled(values[senders], weights)
        return jax.ops.segment_sum(messages, receivers, len(values))

    if reduction == "sum":
        return total(values)
    return _scaled(total(values), _reciprocal(total(jnp.ones(len(values), values.dtype))))


def pool(values: jax.Array, graphs: jraph.GraphsTuple, reduction: str = "mean") -> jax.Array:
    """Combines the values of the nodes of each graph: the readout of a `Neuron`.

    Args:
        values: One row for each node, of any shape. Those of padding nodes must be finite too.
        graphs: The batch.
        reduction: ``"mean"``, ``"sum"`` or ``"max"``.

    Returns:
        One row for each graph, with zero for a graph without nodes.
    """
    values, reduction = _node_values(values, graphs), choose("reduction", reduction, _REDUCTIONS)
    sizes = jnp.asarray(graphs.n_node)
    owners = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(values))
    if reduction == "max":
        return _segment_max(values, owners, len(sizes))
    # With indices_are_sorted, a GPU would hold a whole row of all particles in each thread.
    sums = jax.ops.segment_sum(values, owners, len(sizes))
    return sums if reduction == "sum" else _scaled(sums, _reciprocal(sizes.astype(values.dtype)))


@pytree
class NeighbourTable:
    """An adjacency matrix: the first neighbours of each node, and a list of the other edges.

    Entries that only fill a shape have weight zero.
    """

    neighbours: Int[Tensor, "degree nodes"]
    weights: Float[Tensor, "degree nodes"]
    other_ends: Int[Tensor, "2 others"]
    other_weights: Float[Tensor, " others"]
    transpose: "NeighbourTable | None" = None
    """None if the matrix is symmetric."""

    def multiply(self, values: jax.Array) -> jax.Array:
        """The product of the matrix with one row for each node."""
        # The transpose of a gather would scatter. This is JAX's one way to declare the transpose of
        # a linear map that supports vmap and both modes of differentiation. It never applies the
        # inverse map, which is its first argument, unless that has parameters.
        products = self._product, (self.transpose or self)._product
        return jax.lax.custom_linear_solve(lambda x: x, values, *products)

    def _product(self, _: object, values: jax.Array) -> jax.Array:
        def messages(senders: Tensor, weights: Tensor) -> jax.Array:
            return _scaled(values.at[senders].get(mode="promise_in_bounds"), weights)

        first, *rest = map(messages, self.neighbours, self.weights)
        total = sum(rest, first)
        if not self.other_weights.size:
            return total
        receivers, senders = self.other_ends
        return total.at[receivers].add(messages(senders, self.other_weights))


def neighbour_table(graphs: jraph.GraphsTuple, *, symmetric: bool = True) -> NeighbourTable:
    """The tables of padded batches on the host, with their leading axes."""
    if symmetric:
        # Only the padding edges are then self-loops.
        return _table(graphs, graphs.senders != graphs.receivers)
    is_kept = np.ones(graphs.senders.shape, bool)
    reverse = graphs._replace(senders=graphs.receivers, receivers=graphs.senders)
    return dataclasses.replace(_table(reverse, is_kept), transpose=_table(graphs, is_kept))


def _table(graphs: jraph.GraphsTuple, is_kept: np.ndarray) -> NeighbourTable:
    """That of the nodes to which each node sends these edges."""
    *leading, num_nodes, _ = graphs.nodes.shape
    senders, receivers = np.atleast_2d(graphs.senders, graphs.receivers)
    batch, edge = np.nonzero(np.atleast_2d(is_kept))
    edge = edge[np.lexsort((senders[batch, edge], batch))]
    node, neighbour, given = senders[batch, edge], receivers[batch, edge], edge_weights(graphs)
    weight = np.ones(len(edge), np.float32) if given is None else np.atleast_2d(given)[batch, edge]
    rank = _rank_among_equals(batch * num_nodes + node)

    def most_others(degree: int) -> int:
        return padded_size(int(np.bincount(batch[rank >= degree], minlength=1).max()))

    degrees = range(1, _MAX_DEGREE + 1)
    degree = min(degrees, key=lambda size: size * num_nodes + _SCATTER_COST * most_others(size))
    inside = rank < degree

    def in_table(values: np.ndarray) -> np.ndarray:
        table = np.zeros((len(senders), degree, num_nodes), values.dtype)
        table[batch[inside], rank[inside], node[inside]] = values[inside]
        return table.reshape(*leading, degree, num_nodes)

    def in_list(values: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(senders), most_others(degree)), values.dtype)
        rows[batch[~inside], _rank_among_equals(batch[~inside])] = values[~inside]
        return rows.reshape(*leading, rows.shape[1])

    ends = np.stack([in_list(node), in_list(neighbour)], axis=-2)
    return NeighbourTable(in_table(neighbour), in_table(weight), ends, in_list(weight))


# The table cannot travel in the batch, whose fields jraph's layers take for features.
_CURRENT: contextvars.ContextVar[tuple[jraph.GraphsTuple, NeighbourTable | None] | None]
_CURRENT = contextvars.ContextVar("neighbour_table", default=None)


@contextlib.contextmanager
def using_table(graphs: jraph.GraphsTuple, table: NeighbourTable | None) -> Iterator[None]:
    """Offers `aggregate` the table of this batch."""
    token = _CURRENT.set((graphs, table))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def _table_of(graphs: jraph.GraphsTuple) -> NeighbourTable | None:
    """The offered table, unless the neuron has replaced the edges or their weights."""
    if (current := _CURRENT.get()) is None:
        return None
    known, table = current
    has_same_edges = graphs.senders is known.senders and graphs.receivers is known.receivers
    return table if has_same_edges and edge_weights(graphs) is edge_weights(known) else None


def _node_values(values: ArrayLike, graphs: jraph.GraphsTuple) -> jax.Array:
    values = jnp.asarray(values)
    rows = [leaf.shape[0] for leaf in jax.tree.leaves(graphs.nodes)] or values.shape
    if not values.ndim or len(values) != rows[0]:
        raise InputError(f"values must have one row for each node, not the shape {values.shape}.")
    return values.astype(jnp.result_type(values, float))


def _scaled(rows: jax.Array, factors: Tensor) -> jax.Array:
    return rows * factors.astype(rows.dtype).reshape(-1, *[1] * (rows.ndim - 1))


def _reciprocal(totals: jax.Array) -> jax.Array:
    return 1 / jnp.where(totals == 0, 1, totals)


def _segment_max(values: jax.Array, segments: jax.Array, size: int) -> jax.Array:
    largest = jax.ops.segment_max(values, segments, size)
    return jnp.where(jnp.isneginf(largest), 0, largest)


def _rank_among_equals(ordered: np.ndarray) -> np.ndarray:
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
