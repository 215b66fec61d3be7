"""An embedding that can evaluate any selection of graphs, and does no work on the others.

The selection is read through a window of fixed size, which takes as many whole graphs as fit.
Shapes are then the same for every minibatch, however ragged the graphs, and the number of windows
follows the selection, so a short last minibatch costs only its own graphs.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mfgnn.arrays import Tensor, Tree, matmul, pytree, static
from mfgnn.embedding.base import Count, Embedding, InParts
from mfgnn.embedding.factors import embed_nodes, merge_nodes, readout_weights
from mfgnn.embedding.feature_map import FeatureMap
from mfgnn.embedding.neurons import JraphBatch, padded_batch, with_spare_row
from mfgnn.embedding.tiles import tile_sizes
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.batches import offsets
from mfgnn.model.networks import Network, canonical_network
from mfgnn.model.neuron import Model, Neuron, Params, count_particles

# Merging equal nodes makes graphs of one size ragged, so it must save at least this share.
_MIN_SAVING = 0.2
# Nodes are gathered in rows of several, as long as padding the rows adds at most this share. One
# by one, the step of a narrow network takes 1.4 times as long.
_MAX_PADDING = 0.03
_MAX_ROW_LENGTH = 16


@pytree
class Windows(InParts):
    """Graphs stored as runs of rows. Only the first ``count`` are evaluated; the rest give zero.

    ``first`` and ``sizes`` say where each graph's rows lie in each kind of array (nodes, edges).
    A window holds the ``largest`` graph, and has enough slots to be filled by ``small`` ones.
    """

    rows: "_NodeRows | _GraphRows"
    first: Int[Array, "examples kinds"]
    sizes: Int[Array, "examples kinds"]
    count: Int[Array, ""]
    largest: tuple[int, ...] = static()
    typical: tuple[float, ...] = static()
    small: float = static()

    @property
    def num_examples(self) -> int:
        return self.sizes.shape[-2]

    @property
    def cost(self) -> int:
        return math.ceil(self.num_examples * self.rows.length * sum(self.typical))

    @property
    def peak_size(self) -> int:
        return jax.eval_shape(Windows._one_graph, self).peak_size

    def select(self, examples: Int[Array, " selected"], count: Count = None) -> Self:
        first, sizes = _take(self.first, examples), _take(self.sizes, examples)
        count = jnp.asarray(len(examples) if count is None else count, jnp.int32)
        return dataclasses.replace(self, first=first, sizes=sizes, count=count)

    def _sum(self, function: Callable[..., Tree], like: Tree, *rows: jax.Array) -> Tree:
        def add(total: Tree, window: Embedding, examples: jax.Array) -> Tree:
            own = (jnp.take(x, examples, axis=0, mode="fill", fill_value=0) for x in rows)
            term = function(window, *own)
            return jax.tree.map(lambda old, new: old + new.astype(old.dtype), total, term)

        return self._fold(add, jax.tree.map(jnp.zeros_like, like), count_particles(like))

    def _map(self, function: Callable[[Embedding], jax.Array], params: Params) -> jax.Array:
        def put(table: jax.Array, window: Embedding, examples: jax.Array) -> jax.Array:
            return table.at[examples].set(function(window).astype(table.dtype))

        # The last row is spare, as in `scatter_rows`.
        shape = (self.num_examples + 1, *jax.eval_shape(function, self._one_graph()).shape[1:])
        empty = jnp.zeros(shape, jax.tree.leaves(params)[0].dtype)
        return self._fold(put, empty, count_particles(params))[:-1]

    def _fold(self, visit: Callable[..., Tree], initial: Tree, num_particles: int) -> Tree:
        """Folds ``visit(result, window, its examples)``. An empty slot has ``num_examples``."""
        num_slots, capacity = self._window_shape(num_particles)

        def advance(state: tuple[jax.Array, Tree]) -> tuple[jax.Array, Tree]:
            done, result = state
            examples = done + jnp.arange(num_slots, dtype=jnp.int32)
            sizes = _take(self.sizes, examples)
            mask = (jnp.cumsum(sizes, axis=0) <= jnp.array(capacity, jnp.int32)).all(axis=1)
            mask &= examples < self.count
            window = self.rows.window(_take(self.first, examples), sizes * mask[:, None], capacity)
            examples = jnp.where(mask, examples, self.num_examples)
            return done + mask.sum(dtype=jnp.int32), visit(result, window, examples)

        start = jnp.int32(0), initial
        return jax.lax.while_loop(lambda state: state[0] < self.count, advance, start)[1]

    def _one_graph(self) -> Embedding:
        return self.rows.window(self.first[:1], self.sizes[:1], self.largest)

    def _window_shape(self, num_particles: int) -> tuple[int, tuple[int, ...]]:
        """How many graphs a window may hold, and how many rows of each kind."""
        # A window keeps its activations and their slopes. Powers of two divide usual minibatches.
        per_graph = 2 * num_particles * self.rows.length * sum(self.typical)
        fitting = max(int(tile_sizes().tile / per_graph), 1)
        graphs = min(1 << (fitting.bit_length() - 1), tile_sizes().window_graphs, self.num_examples)
        capacity = tuple(
            max(largest, math.ceil(graphs * typical))
            for largest, typical in zip(self.largest, self.typical, strict=True)
        )
        return min(math.ceil(capacity[0] / self.small), self.num_examples), capacity


def windows(model: Model, data: Dataset) -> Windows:
    """The embedding for minibatches of a data set."""
    rows, sizes = (
        _node_rows(model, data) if isinstance(model, Network) else _graph_rows(model, data)
    )
    first = np.column_stack([offsets(column) for column in sizes.T])
    return Windows(
        jax.device_put(rows),
        jax.device_put(first.astype(np.int32)),
        jax.device_put(sizes.astype(np.int32)),
        jax.device_put(np.int32(len(data))),
        tuple(np.maximum(sizes.max(axis=0), 1).tolist()),
        tuple(sizes.mean(axis=0).tolist()),
        float(max(sizes[:, 0].min(), sizes[:, 0].mean() / 1.5)),
    )


def with_shared_shapes(embedding: Embedding, node_range: tuple[int, int]) -> Embedding:
    """A network's embedding for minibatches, in shapes that other data sets can share.

    Args:
        embedding: From ``embed(..., minibatches=True)``.
        node_range: The fewest and the most nodes of a graph in any of the data sets.
    """
    assert isinstance(embedding, Windows) and isinstance(embedding.rows, _NodeRows)
    rows = embedding.rows
    small, large = (-(-nodes // rows.length) for nodes in node_range)
    total = large * embedding.num_examples
    rows = jax.tree.map(lambda leaf: np.resize(leaf, (total, *leaf.shape[1:])), rows)
    return dataclasses.replace(
        embedding, rows=rows, largest=(large,), typical=(large,), small=small
    )


@pytree
class _NodeRows:
    """Each graph's node embeddings, and their weights in its readout, one graph after another."""

    types: Float[Tensor, "rows length dim"]
    weights: Float[Tensor, "rows length"]
    model: Network = static()

    @property
    def length(self) -> int:
        return self.weights.shape[-1]

    def window(self, first: jax.Array, sizes: jax.Array, capacity: tuple[int, ...]) -> Embedding:
        member, rows = _concatenate_runs(first[:, 0], sizes[:, 0], capacity[0])
        pooling: Any = _RowPooling(member.astype(self.weights.dtype), _take(self.weights, rows))
        types = _take(self.types, rows).reshape(-1, self.types.shape[-1])
        return FeatureMap(types.T, pooling, self.model)


@pytree
class _RowPooling:
    """Pools the nodes of each row, and then the rows of each graph."""

    member: Float[Array, "examples rows"]
    weights: Float[Array, "rows length"]

    @property
    def num_examples(self) -> int:
        return len(self.member)

    def pool(self, values: Float[Array, "nodes columns"]) -> Float[Array, "examples columns"]:
        rows = self.weights[..., None] * values.reshape(*self.weights.shape, -1)
        return matmul(self.member, rows.sum(axis=1))

    def unpool(self, values: Float[Array, "examples columns"]) -> Float[Array, "nodes columns"]:
        rows = matmul(values.T, self.member).T
        return (rows[:, None] * self.weights[..., None]).reshape(self.weights.size, -1)


@pytree
class _GraphRows:
    """Features and edges for a user's neuron. Each graph numbers its own nodes from zero."""

    nodes: Float[Tensor, "nodes features"]
    ends: Int[Tensor, "edges 2"]
    edges: dict[str, Tensor] | None
    model: Neuron = static()
    length: ClassVar[int] = 1

    def window(self, first: jax.Array, sizes: jax.Array, capacity: tuple[int, ...]) -> Embedding:
        n_node, n_edge = sizes.T
        # jraph's padding graph needs a node of its own.
        has_node, nodes = _concatenate_runs(first[:, 0], n_node, capacity[0] + 1)
        has_edge, edges = _concatenate_runs(first[:, 1], n_edge, capacity[1])
        features = jnp.where(has_node.any(axis=0)[:, None], _take(self.nodes, nodes), 0)
        ends = _take(self.ends, edges).T + _of_owner(has_edge, jnp.cumsum(n_node) - n_node)
        # The last row is zero.
        rows = jnp.where(has_edge.any(axis=0), edges, len(self.ends) - 1)
        values = jax.tree.map(lambda each: _take(each, rows), self.edges)
        return JraphBatch(padded_batch(features, ends, n_node, n_edge, values), self.model)


def _node_rows(model: Network, data: Dataset) -> tuple[_NodeRows, np.ndarray]:
    nodes, sizes = embed_nodes(model, data), data.example_sizes
    merged, weights = merge_nodes(model, nodes, sizes), readout_weights(model, sizes)
    if (pooling := merged.pooling).nnz < (1 - _MIN_SAVING) * len(nodes):
        nodes, weights, sizes = merged.types[pooling.indices], pooling.data, np.diff(pooling.indptr)
    length = max(
        length
        for length in range(1, _MAX_ROW_LENGTH + 1)
        if np.sum(-sizes % length) <= _MAX_PADDING * len(nodes)
    )
    ends = np.repeat(np.cumsum(sizes), -sizes % length)
    nodes = np.insert(nodes, ends, 0, axis=0).reshape(-1, length, nodes.shape[1])
    in_rows = np.insert(weights, ends, 0).reshape(-1, length).astype(np.float32)
    return _NodeRows(nodes, in_rows, canonical_network(model)), -(-sizes[:, None] // length)


def _graph_rows(model: Neuron, data: Dataset) -> tuple[_GraphRows, np.ndarray]:
    graphs = data.graphs
    ends = np.column_stack([graphs.senders, graphs.receivers])
    ends = ends - np.repeat(offsets(graphs.n_node), graphs.n_edge)[:, None]
    # The spare row serves the padding edges, and a data set without edges.
    ends, edges = jax.tree.map(with_spare_row, (ends.astype(np.int32), graphs.edges))
    rows = _GraphRows(graphs.nodes.astype(np.float32), ends, edges, model)
    return rows, np.column_stack([graphs.n_node, graphs.n_edge])


def _concatenate_runs(
    first: Int[Array, " slots"], sizes: Int[Array, " slots"], capacity: int
) -> tuple[Bool[Array, "slots capacity"], Int[Array, " capacity"]]:
    """Puts runs of rows side by side: which run owns each position, and the row that goes there."""
    positions, stops = jnp.arange(capacity, dtype=jnp.int32), jnp.cumsum(sizes)
    starts = stops - sizes
    member = (positions >= starts[:, None]) & (positions < stops[:, None])
    return member, positions + _of_owner(member, first - starts)


def _of_owner(member: Bool[Array, "slots capacity"], values: Int[Array, " slots"]) -> jax.Array:
    return jnp.where(member, values[:, None], 0).sum(axis=0, dtype=jnp.int32)


def _take(array: Tensor, rows: jax.Array) -> jax.Array:
    return jnp.take(array, rows, axis=0, mode="clip")
