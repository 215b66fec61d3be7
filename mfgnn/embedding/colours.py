"""A user's neuron of a stated depth, evaluated once for each colour of colour refinement.

After L rounds of message passing, a node's value depends only on its colour at depth L. So the
neuron runs on the *quotient graph*, which has a node for each colour with the incoming edges of one
member, and P pools its values into examples.

References:
    Bollen, Steegmans, Van den Bussche and Vansummeren, "Learning graph neural networks using exact
    compression", arXiv:2304.14793.
"""

import dataclasses
import functools
import weakref

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import scipy.sparse

from mfgnn.arrays import pytree
from mfgnn.compilation import NestableProgram
from mfgnn.embedding.base import Embedding, Masses, Outputs, PerExample, Potential, Slope
from mfgnn.embedding.factors import Pooling, as_pooling, distinct_rows
from mfgnn.embedding.neurons import JraphBatch, batch_of_nodes, dense_graphs
from mfgnn.errors import InputError
from mfgnn.graphs.base import Dataset
from mfgnn.graphs.nodes import NodeDataset
from mfgnn.model.networks import Network
from mfgnn.model.neuron import Neuron, Params

# A colour costs about twice what a node does: it takes two passes, and has more edges.
_MAX_SHARE = 0.5
# The check moves draws of ``init`` by this much, since a layer may start at zero.
_PERTURBATIONS = (0.1, 0.5)
# Relative to the largest value. Sums in another order differ by a hundred times less.
_TOLERANCE = 1e-4

# The colours of the neurons that have passed the check. A search tries each at many output scales.
_CHECKED: weakref.WeakKeyDictionary[Dataset, dict[Neuron, tuple[np.ndarray, np.ndarray]]]
_CHECKED = weakref.WeakKeyDictionary()


@pytree
class Colours(Embedding):
    """Φ = P·(the neuron's values on the quotient graph). Particles are added up before P."""

    quotient: JraphBatch
    pooling: Pooling

    @property
    def num_examples(self) -> int:
        return self.pooling.num_examples

    @property
    def cost(self) -> int:
        return self.quotient.cost

    @property
    def peak_size(self) -> int:
        return self.quotient.peak_size

    @property
    def is_deep(self) -> bool:
        return True

    @property
    def head(self) -> Network | None:
        return self.quotient.head

    def outputs(self, params: Params) -> Outputs:
        values = self.quotient.outputs(params)
        return self.pooling.pool(values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def weighted_sum(self, params: Params, masses: Masses) -> PerExample:
        return self.pooling.pool(self.quotient.weighted_sum(params, masses))

    def potential_and_pullback(
        self, params: Params, cotangent: PerExample
    ) -> tuple[Potential, Params]:
        return self.quotient.potential_and_pullback(params, self.pooling.unpool(cotangent))

    def gradient(self, params: Params, masses: Masses, slope: Slope, *rows: jax.Array) -> Params:
        def on_colours(values: jax.Array, *rows: jax.Array) -> jax.Array:
            return self.pooling.unpool(slope(self.pooling.pool(values), *rows))

        return self.quotient.gradient(params, masses, on_colours, *rows)


def embed_colours(model: Neuron, data: Dataset) -> Colours | None:
    """None if that saves too little. Raises an `InputError` if the neuron is not as it says."""
    assert model.depth is not None
    graphs, sizes = dense_graphs(data), data.example_sizes
    checked = _CHECKED.setdefault(data, {})
    unscaled = dataclasses.replace(model, output_scale=model.output_scale and 1.0)
    members, colours = checked.get(unscaled) or refine(graphs, model.depth)
    if len(members) == len(colours):
        return None
    quotient = batch_of_nodes(model, _quotient(graphs, members, colours), np.arange(len(members)))
    if unscaled not in checked:
        _check(quotient, batch_of_nodes(model, graphs, np.arange(len(colours))), colours)
        checked[unscaled] = members, colours
    if len(members) > _MAX_SHARE * len(colours):
        return None
    weights = np.repeat(1 / sizes if model.readout == "mean" else np.ones(len(sizes)), sizes)
    pooled = colours[data.indices] if isinstance(data, NodeDataset) else colours
    entries = weights, (np.repeat(np.arange(len(sizes)), sizes), pooled)
    return with_pooling(quotient, scipy.sparse.csr_array(entries, (len(sizes), len(members))))


def with_pooling(quotient: JraphBatch, pooling: scipy.sparse.csr_array) -> Colours:
    return Colours(quotient.with_table(symmetric=False), jax.device_put(as_pooling(pooling)))


def refine(graphs: jraph.GraphsTuple, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """A member of each colour, and the colour of each node. Features and edges count exactly."""
    members, colours = distinct_rows(graphs.nodes)
    on_edges = [np.zeros(len(graphs.senders)), *jax.tree.leaves(graphs.edges)]
    kinds, generator = distinct_rows(np.column_stack(on_edges))[1], np.random.default_rng(0)
    for _ in range(depth):
        messages = np.unique(kinds * len(members) + colours[graphs.senders], return_inverse=True)
        # Sums of random 64-bit codes tell the multisets of messages apart.
        codes = generator.integers(2**64, size=len(messages[0]) + len(members), dtype=np.uint64)
        sums = codes[len(messages[0]) + colours]
        np.add.at(sums, graphs.receivers, codes[messages[1]])
        before = len(members)
        _, members, colours = np.unique(sums, return_index=True, return_inverse=True)
        if len(members) == before:
            break
    return members, colours


def _quotient(
    graphs: jraph.GraphsTuple, members: np.ndarray, colours: np.ndarray
) -> jraph.GraphsTuple:
    kept = np.flatnonzero(members[colours[graphs.receivers]] == graphs.receivers)
    return graphs._replace(
        nodes=graphs.nodes[members],
        edges=jax.tree.map(lambda values: values[kept], graphs.edges),
        senders=colours[graphs.senders[kept]],
        receivers=colours[graphs.receivers[kept]],
        n_node=np.array([len(members)]),
        n_edge=np.array([len(kept)]),
    )


def _check(quotient: JraphBatch, whole: JraphBatch, colours: np.ndarray) -> None:
    found, expected = map(np.asarray, _probe(quotient, whole))
    found, size = found[colours], np.abs(expected[np.isfinite(expected)]).max(initial=0)
    is_off = ~np.isclose(found, expected, 0, _TOLERANCE * size, equal_nan=True).all(axis=(1, 2))
    if is_off.any():
        raise InputError(
            f"{whole.model} depends on more than {whole.model.depth} rounds of messages: at "
            f"{is_off.sum():,} of {len(is_off):,} nodes, its value changes if equal nodes are "
            "merged. Raise depth; a neighbour's degree counts as a round. If it counts outgoing "
            "edges, or pools or normalises over a graph, leave depth out and pool in apply."
        )


@functools.partial(NestableProgram, level=0)
def _probe(*batches: JraphBatch) -> list[Outputs]:
    """The values of the same few particles on each batch."""
    model, generator = batches[0].model, np.random.default_rng(0)

    def perturbed(leaf: jax.Array) -> jax.Array:
        noise = np.multiply.outer(_PERTURBATIONS, generator.standard_normal(leaf.shape))
        return leaf + noise.astype(leaf.dtype)

    params = jax.tree.map(
        perturbed, model.init(jax.random.key(0), batches[0].graphs.nodes.shape[1])
    )
    if model.output_scale:
        rows = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(params)]
        params = jnp.hstack([*rows, jnp.ones((len(_PERTURBATIONS), 1))])
    return [batch.untiled_outputs(params) for batch in batches]
