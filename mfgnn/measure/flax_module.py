"""A cloud as a Flax NNX module."""

import functools

import jax
import jax.numpy as jnp
import jraph
import scipy.sparse
from flax import nnx

from mfgnn.arrays import matmul, matmul_precision
from mfgnn.embedding.base import equal_masses
from mfgnn.embedding.tiles import particles_per_tile, sum_tiles
from mfgnn.errors import InputError
from mfgnn.measure.cloud import ParticleCloud
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Params, neuron_outputs
from mfgnn.model.standardisation import to_target_units


class CloudModule(nnx.Module):
    """The network f = (1/h) Σ_p Φ(w_p, ·) of a cloud, with the particles as its parameters.

    Args:
        cloud: One cloud, without replicas.
    """

    def __init__(self, cloud: ParticleCloud) -> None:
        if not isinstance(cloud, ParticleCloud) or cloud.num_replicas is not None:
            raise InputError(f"Expected one cloud, such as run.measure, not {cloud!r}.")
        leaves, structure = jax.tree.flatten(cloud)
        self.particles = nnx.List([nnx.Param(leaf) for leaf in leaves])
        self.structure = nnx.static(structure)

    def to_cloud(self) -> ParticleCloud:
        """Converts the module back, for instance after training with optax.

        Returns:
            A cloud with the current parameters.
        """
        return jax.tree.unflatten(self.structure, [leaf[...] for leaf in self.particles])

    def __call__(self, graphs: jraph.GraphsTuple, *, per_node: bool = False) -> jax.Array:
        """Computes the predictions.

        Args:
            graphs: A batch, padded or not, whose edges are listed once in each direction and that
                has no self-loops, as ``data.to_jraph()`` gives. Sparse features are made dense.
            per_node: Whether to predict each node, as in a node task.

        Returns:
            One prediction for each graph or node, with a last axis of outputs if there are several.
        """
        if scipy.sparse.issparse(graphs.nodes):
            graphs = graphs._replace(nodes=graphs.nodes.toarray())
        cloud, nodes = self.to_cloud(), graphs.nodes
        graphs = jax.tree.map(jnp.asarray, graphs)
        if isinstance(cloud.model, Network):
            # It scales them itself, before they are rounded to float32.
            graphs = graphs._replace(nodes=nodes)
            apply = functools.partial(cloud.model.apply, per_node=per_node)
        else:
            by_node = per_node or bool(cloud.schema and cloud.schema.node_task)
            apply = functools.partial(neuron_outputs, cloud.model, per_node=by_node)
        cloud.check_features(graphs.nodes.shape[-1])

        def on_tile(tile: Params, masses: jax.Array) -> jax.Array:
            return matmul(jax.vmap(apply, (0, None), -1)(tile, graphs), masses)

        size = particles_per_tile(len(graphs.nodes) + len(graphs.senders))
        with jax.default_matmul_precision(matmul_precision()):
            outputs = sum_tiles(on_tile, cloud.params, equal_masses(cloud.params), size)
        return jnp.asarray(to_target_units(cloud.model.target_scaling, outputs))
