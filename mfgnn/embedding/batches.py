"""A data set packed into equal-sized batches of whole graphs, evaluated one after another.

A batch holds all nodes of its graphs, so its predictions are complete before its pullback starts
and one pass over the data gives the force.
"""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jraph
import numpy as np
from jaxtyping import Int

from mfgnn.arrays import Tensor, Tree, is_traced, pytree, static, to_host
from mfgnn.compilation import padded_size
from mfgnn.embedding.base import Embedding, InParts, gather_rows, scatter_rows
from mfgnn.embedding.factors import Factors, SparsePooling, readout_weights
from mfgnn.embedding.feature_map import FeatureMap
from mfgnn.embedding.neurons import JraphBatch, padded_batch
from mfgnn.embedding.tiles import sum_over, tile_sizes
from mfgnn.model.networks import Network, canonical_network
from mfgnn.model.neuron import Neuron, Params

# About the share of a batch that best-fit packing fills with graphs.
_FILLED = 0.98


@pytree
class Batches(InParts):
    """Embeddings stacked along a leading axis.

    ``examples`` says which example is in each slot of each batch; an empty slot has ``size``.
    """

    batches: Embedding
    examples: Int[Tensor, "batches slots"]
    size: int = static()

    @property
    def num_examples(self) -> int:
        return self.size

    @property
    def cost(self) -> int:
        return self.examples.shape[-2] * self.batches.cost

    @property
    def peak_size(self) -> int:
        return self.batches.peak_size

    @property
    def network(self) -> Network | None:
        return self.batches.network

    @property
    def is_deep(self) -> bool:
        return self.batches.is_deep

    @property
    def head(self) -> Network | None:
        return self.batches.head

    def factors(self) -> Factors | None:
        if not isinstance(self.batches, FeatureMap):
            return None
        whole: Any = self if is_traced(self) else to_host(self)
        types, pooling = whole.batches.types, whole.batches.pooling
        batch = np.arange(len(types))[:, None]
        joined = SparsePooling(
            whole.examples[batch, pooling.examples].ravel(),
            (batch * self.batches.cost + pooling.types).ravel(),
            pooling.weights.ravel(),
            self.size,
            self.cost,
        )
        return Factors(types.transpose(0, 2, 1).reshape(self.cost, -1), joined, self.batches.model)

    def _map(self, function: Callable[[Embedding], jax.Array], params: Params) -> jax.Array:
        return scatter_rows(jax.lax.map(function, self.batches), self.examples, self.size)

    def _sum(self, function: Callable[..., Tree], like: Tree, *rows: jax.Array) -> Tree:
        in_slots = [gather_rows(values, self.examples) for values in rows]
        at_once = 1 if self.network else tile_sizes().concurrent_batches
        return sum_over(lambda entry: function(*entry), (self.batches, *in_slots), at_once=at_once)


class Packing(NamedTuple):
    """The batch of each graph, and its slot among the graphs of that batch."""

    batch: np.ndarray
    slot: np.ndarray

    @property
    def examples(self) -> np.ndarray:
        """The graph in each slot of each batch, or the number of graphs if it is empty."""
        table = np.full((self.batch.max() + 1, self.slot.max() + 1), len(self.batch), np.int32)
        table[self.batch, self.slot] = np.arange(len(self.batch))
        return table

    def table(self, sizes: np.ndarray) -> np.ndarray:
        """A number for each graph, laid out as batches × slots, with zero in empty slots."""
        return np.pad(sizes, (0, 1))[self.examples]

    def positions(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The batch of each node (or edge) and its position there, given each graph's count."""
        table = self.table(sizes)
        start = (table.cumsum(axis=1) - table)[self.batch, self.slot]
        shift = np.repeat(start - (sizes.cumsum() - sizes), sizes)
        return np.repeat(self.batch, sizes), np.arange(sizes.sum()) + shift

    def lay_out(self, values: np.ndarray, sizes: np.ndarray, length: int) -> np.ndarray:
        """A row for each node (or edge) as batches × length, with zero after those of a batch."""
        table = np.zeros((self.batch.max() + 1, length, *values.shape[1:]), values.dtype)
        table[self.positions(sizes)] = values
        return table


def pack(sizes: np.ndarray, capacity: int) -> Packing:
    """Best-fit bin packing, in a fixed shuffled order so that sorted data packs well too."""
    capacity = max(capacity, int(sizes.max()))
    batch, slot = np.empty((2, len(sizes)), np.int64)
    bins: list[tuple[int, int, int]] = []  # free nodes, batch, graphs so far
    num_batches, smallest = 0, int(sizes.min())
    for graph in np.random.default_rng(0).permutation(len(sizes)).tolist():
        size = int(sizes[graph])
        best = bisect.bisect_left(bins, (size, 0, 0))
        if best == len(bins):
            bins.append((capacity, num_batches, 0))
            num_batches += 1
        free, index, held = bins.pop(best)
        batch[graph], slot[graph] = index, held
        if free - size >= smallest:
            bisect.insort(bins, (free - size, index, held + 1))
    return Packing(batch, slot)


def pack_evenly(sizes: np.ndarray, capacity: int) -> Packing:
    """`pack`, in the smallest padded size that needs no more batches. It leaves a node spare."""
    total = sizes.sum() + 1
    if (num_batches := math.ceil(total / (_FILLED * capacity))) > 1:
        num_batches += -num_batches % tile_sizes().concurrent_batches
    return pack(sizes, padded_size(math.ceil(total / (_FILLED * num_batches))) - 1)


def node_batches(
    model: Network, embedded: np.ndarray, sizes: np.ndarray, packing: Packing
) -> Batches:
    """Batches of a built-in network, in which every node is a type of its own."""
    examples, length = packing.examples, int(packing.table(sizes).sum(axis=1).max())
    owners = packing.lay_out(np.repeat(packing.slot, sizes).astype(np.int32), sizes, length)
    weights = packing.lay_out(readout_weights(model, sizes).astype(np.float32), sizes, length)
    nodes = np.broadcast_to(np.arange(length, dtype=np.int32), owners.shape)
    pooling = SparsePooling(owners, nodes, weights, examples.shape[1], length)
    types = packing.lay_out(embedded, sizes, length).transpose(0, 2, 1)
    stacked = FeatureMap(types, pooling, canonical_network(model))
    return jax.device_put(Batches(stacked, examples, len(sizes)))


def jraph_batches(
    model: Neuron,
    graphs: jraph.GraphsTuple,
    packing: Packing,
    *,
    capacity: tuple[int, int] = (0, 0),
) -> Batches:
    """Jraph batches that hold at least ``capacity`` nodes and edges, in one of a few shapes."""
    # jraph's padding graph needs a slot, a node and an edge of its own.
    num_slots = packing.slot.max() + 1
    spare = (0, 0), (0, padded_size(int(num_slots) + 1) - 1 - num_slots)
    examples = np.pad(packing.examples, spare, constant_values=len(packing.batch))
    n_node, n_edge = (np.pad(packing.table(x), spare) for x in (graphs.n_node, graphs.n_edge))
    num_nodes = padded_size(max(int(n_node.sum(axis=1).max()) + 1, capacity[0]))
    num_edges = padded_size(max(int(n_edge.sum(axis=1).max()) + 1, capacity[1]))

    nodes = packing.lay_out(np.asarray(graphs.nodes, np.float32), graphs.n_node, num_nodes)
    ends = packing.positions(graphs.n_node)[1][np.column_stack([graphs.senders, graphs.receivers])]
    ends, edges = jax.tree.map(
        lambda values: packing.lay_out(values, graphs.n_edge, num_edges), (ends, graphs.edges)
    )
    stacked = padded_batch(nodes, np.moveaxis(ends, -1, 0), n_node, n_edge, edges)
    return jax.device_put(Batches(JraphBatch(stacked, model), examples, len(packing.batch)))
