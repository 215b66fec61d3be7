"""A user's neuron, vmapped over the particles, on a padded jraph batch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import scipy.sparse

from mfgnn.arrays import (
    Tensor,
    backend,
    matmul,
    matmul_precision,
    namespace,
    pytree,
    static,
    to_host,
)
from mfgnn.compilation import temporary_bytes
from mfgnn.embedding.base import (
    Embedding,
    Masses,
    Outputs,
    PerExample,
    Potential,
    Slope,
    expand_outputs,
)
from mfgnn.embedding.tiles import BYTES_PER_ACTIVATION, map_tiles, sum_tiles, tile_sizes
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.nodes import NodeDataset
from mfgnn.model.message_passing import NeighbourTable, neighbour_table, using_table
from mfgnn.model.networks import Network
from mfgnn.model.neuron import (
    Neuron,
    Params,
    count_particles,
    head_of,
    neuron_outputs,
    particle_template,
)

# 2 GiB in float32.
_MAX_DENSE_ENTRIES = 2**29
# The memory of one particle is the mean over this many.
_MEASURED_PARTICLES = 4


@pytree
class JraphBatch(Embedding):
    """A batch from `padded_batch`. Its padding graphs give zero."""

    graphs: jraph.GraphsTuple
    model: Neuron = static()
    selected: jax.Array | None = None
    """For a node task, the nodes that are the examples."""
    table: NeighbourTable | None = None

    @property
    def num_examples(self) -> int:
        if self.selected is not None:
            return self.selected.shape[-1]
        return self.graphs.n_node.shape[-1] - 1

    @property
    def cost(self) -> int:
        return self.graphs.nodes.shape[-2] + self.graphs.senders.shape[-1]

    @property
    def peak_size(self) -> int:
        stacked_axes = self.graphs.n_node.ndim - 1
        leaves, structure = jax.tree.flatten(self)
        shapes = tuple(jax.ShapeDtypeStruct(x.shape[stacked_axes:], x.dtype) for x in leaves)
        return max(_particle_bytes(structure, shapes) // BYTES_PER_ACTIVATION, self.cost)

    @property
    def is_deep(self) -> bool:
        return True

    @property
    def head(self) -> Network | None:
        return head_of(self.model)

    def outputs(self, params: Params) -> Outputs:
        return jnp.moveaxis(map_tiles(jax.vmap(self._neuron), params, self.tile), 0, 2)

    def weighted_sum(self, params: Params, masses: Masses) -> PerExample:
        return sum_tiles(
            lambda tile, masses: matmul(self.outputs(tile), masses), params, masses, self.tile
        )

    def potential_and_pullback(
        self, params: Params, cotangent: PerExample
    ) -> tuple[Potential, Params]:
        both = jax.value_and_grad(lambda particle: jnp.sum(cotangent * self._neuron(particle)))
        return map_tiles(jax.vmap(both), params, self.tile)

    def gradient(self, params: Params, masses: Masses, slope: Slope, *rows: jax.Array) -> Params:
        if count_particles(params) * self.peak_size > tile_sizes().stored:
            return super().gradient(params, masses, slope, *rows)
        outputs, pullback = jax.vjp(self.untiled_outputs, params)
        cotangent = slope(matmul(outputs, masses), *rows).astype(outputs.dtype)
        return pullback(jnp.broadcast_to(cotangent[..., None], outputs.shape))[0]

    def untiled_outputs(self, params: Params) -> Outputs:
        """`outputs` of all particles at once."""
        return jax.vmap(self._neuron, out_axes=2)(params)

    def squared_gradients(self, params: Params) -> Params:
        """The gradient of Σ_i Φ(w, X_i)² at each particle, all at once."""
        return jax.vmap(jax.grad(lambda particle: jnp.sum(self._neuron(particle) ** 2)))(params)

    def with_table(self, *, symmetric: bool = True) -> "JraphBatch":
        """The batch with a table of neighbours."""
        table = jax.device_put(neighbour_table(to_host(self.graphs), symmetric=symmetric))
        return dataclasses.replace(self, table=table)

    # Every program then finds the neuron already traced.
    @jax.jit
    def _neuron(self, particle: Params) -> PerExample:
        with jax.default_matmul_precision(matmul_precision()), using_table(self.graphs, self.table):
            per_node = self.selected is not None
            values = neuron_outputs(self.model, particle, self.graphs, per_node=per_node)
        values = expand_outputs(values)
        if self.selected is not None:
            return values[self.selected]
        return jnp.where(jraph.get_graph_padding_mask(self.graphs)[:, None], values, 0)[:-1]


@functools.lru_cache(maxsize=256)
def _particle_bytes(
    structure: jax.tree_util.PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> int:
    """The temporaries of one particle's gradient, as the compiler reports them."""
    batch = jax.tree.unflatten(structure, shapes)
    template = particle_template(batch.model, batch.graphs.nodes.shape[-1])

    def measured(count: int) -> int:
        params = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), template)
        return temporary_bytes(JraphBatch.squared_gradients, batch, params)

    total = measured(_MEASURED_PARTICLES)
    if backend() != "cpu":
        # The difference leaves out the libraries' workspace, which is tens of megabytes.
        total = measured(2 * _MEASURED_PARTICLES) - total
    return total // _MEASURED_PARTICLES


def node_batch(model: Neuron, data: NodeDataset) -> JraphBatch:
    """The whole graph of a node task."""
    return batch_of_nodes(model, dense_graphs(data), data.indices)


def dense_graphs(data: Dataset) -> jraph.GraphsTuple:
    """The graphs with dense features."""
    graphs = data.graphs
    if not scipy.sparse.issparse(graphs.nodes):
        return graphs
    if data.num_nodes * data.num_features > _MAX_DENSE_ENTRIES:
        raise InputError(
            f"A Neuron takes dense features, and {data.num_nodes:,} × {data.num_features:,} are "
            f"over the limit of {4 * _MAX_DENSE_ENTRIES >> 30} GiB. Use GCN or MPGNN, or fewer "
            "features."
        )
    return graphs._replace(nodes=graphs.nodes.toarray())


def batch_of_nodes(model: Neuron, graphs: jraph.GraphsTuple, selected: np.ndarray) -> JraphBatch:
    """The batch of these graphs, whose examples are some of their nodes."""
    ends = np.column_stack([graphs.senders, graphs.receivers])
    nodes, ends, edges = jax.tree.map(with_spare_row, (graphs.nodes, ends, graphs.edges))
    batch = padded_batch(nodes, ends.T, graphs.n_node, graphs.n_edge, edges)
    return JraphBatch(jax.device_put(batch), model, jax.device_put(selected.astype(np.int32)))


def with_spare_row(values: np.ndarray) -> np.ndarray:
    """The array with a last row of zeros."""
    return np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])


def padded_batch(
    nodes: Tensor, ends: Tensor, n_node: Tensor, n_edge: Tensor, edges: dict[str, Tensor] | None
) -> jraph.GraphsTuple:
    """A batch in the order of `jraph.pad_with_graphs`, in NumPy or JAX and with any leading axes.

    The real graphs come first, then one graph with all padding nodes and edges, then empty graphs.

    Args:
        nodes: The features of the real nodes, and then at least one row of zeros.
        ends: The senders and the receivers. Entries after those of the real edges are ignored.
        n_node: The sizes of the real graphs, none of which is empty, and then zeros.
        n_edge: Their numbers of edges.
        edges: The weights and features of the real edges and then zeros, or None.
    """
    numpy = namespace(nodes, n_node)
    is_first_padding = numpy.arange(n_node.shape[-1] + 1) == (n_node > 0).sum(-1, keepdims=True)
    num_nodes, num_edges = n_node.sum(-1, keepdims=True), n_edge.sum(-1, keepdims=True)

    def with_padding(sizes: Tensor, padding: Tensor) -> Tensor:
        sizes = numpy.concatenate([sizes, 0 * padding], axis=-1)
        return numpy.where(is_first_padding, padding, sizes).astype("int32")

    is_real = numpy.arange(ends.shape[-1]) < num_edges
    senders, receivers = numpy.where(is_real, ends, num_nodes).astype("int32")
    return jraph.GraphsTuple(
        nodes=nodes,
        edges=edges,
        senders=senders,
        receivers=receivers,
        globals=None,
        n_node=with_padding(n_node, nodes.shape[-2] - num_nodes),
        n_edge=with_padding(n_edge, ends.shape[-1] - num_edges),
    )
