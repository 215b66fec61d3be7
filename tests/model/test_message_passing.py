"""`aggregate` and `pool` against dense matrices, with and without a table of neighbours."""

import jax
import jax.numpy as jnp
import jraph
import networkx as nx
import numpy as np
import pytest

import mfgnn as mf
from mfgnn.embedding.embed import embed
from mfgnn.embedding.tiles import tile_sizes
from mfgnn.model import message_passing


def irregular(seed, weighted):
    """Graphs with a hub, isolated nodes and no edges at all, and their adjacency matrices."""
    generator = np.random.default_rng(seed)
    graphs = [nx.star_graph(90), nx.empty_graph(1)]
    graphs += [nx.gnp_random_graph(size, 3 / size, seed) for size in (5, 200, 130, 170)]
    for graph in graphs:
        nx.set_node_attributes(graph, {node: generator.normal(size=2) for node in graph}, "x")
        if weighted:
            weights = {edge: generator.uniform(0.5, 2) for edge in graph.edges}
            nx.set_edge_attributes(graph, weights, "weight")
    data = mf.GraphDataset.from_networkx(graphs, labels=np.arange(6) % 2, features="x")
    features = np.split(data.graphs.nodes, np.cumsum(data.graphs.n_node)[:-1])
    return data, [np.float32(nx.to_numpy_array(graph)) for graph in graphs], features


def dense_aggregate(values, matrix, reduction):
    if reduction == "max":
        largest = jnp.where(matrix[..., None] > 0, values, -1e9).max(axis=1)
        return jnp.where(matrix.any(axis=1, keepdims=True), largest, 0)
    totals = matrix.sum(axis=1, keepdims=True).clip(1e-9) if reduction == "mean" else 1
    return matrix @ values / totals


@pytest.mark.parametrize(
    ("reduction", "weighted"), [("sum", False), ("mean", True), ("max", False)]
)
def test_a_neuron_has_the_outputs_and_two_derivatives_of_the_dense_one(reduction, weighted):
    data, matrices, features = irregular(0, weighted)

    def apply(params, graphs):
        hidden = mf.aggregate(jnp.tanh(graphs.nodes @ params), graphs, reduction)
        return mf.pool(jnp.sin(hidden), graphs, reduction).sum(axis=1)

    def dense(params):
        pairs = zip(matrices, features, strict=True)
        hidden = [dense_aggregate(jnp.tanh(x @ params), matrix, reduction) for matrix, x in pairs]
        return jnp.stack([getattr(jnp, reduction)(jnp.sin(x), axis=0).sum() for x in hidden])

    params = np.random.default_rng(1).normal(size=(3, 2, 4)).astype(np.float32)
    embedding = embed(mf.Neuron(apply, lambda key, size: jnp.ones((size, 4))), data)
    if jax.default_backend() == "cpu":
        table = embedding.batches.table
        assert len(table.weights) > 1 and table.other_weights.any()

    def derivatives(predict):
        gradient = jax.grad(lambda params: jnp.cos(predict(params)).sum())
        with jax.default_matmul_precision("highest"):
            return jax.jit(lambda x: (predict(x), *jax.jvp(gradient, (x,), (x[::-1],))))(params)

    expected = derivatives(lambda params: jax.vmap(dense)(params).mean(axis=0))
    for found, wanted in zip(derivatives(embedding.predict), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


def test_the_table_is_used_only_for_the_edges_that_it_was_made_from(small, monkeypatch):
    used, multiply = [], message_passing.NeighbourTable.multiply
    monkeypatch.setattr(
        message_passing.NeighbourTable, "multiply", lambda *x: used.append(1) or multiply(*x)
    )

    def apply(params, graphs):
        ones = jnp.ones(len(graphs.nodes))
        degrees = mf.aggregate(ones, graphs._replace(nodes=ones))
        assert used or jax.default_backend() != "cpu"
        learned = {"weights": jnp.full(len(graphs.senders), params)}
        return mf.pool(mf.aggregate(ones, graphs._replace(edges=learned)) + degrees, graphs, "sum")

    embedding = embed(mf.Neuron(apply, lambda *_: jnp.ones(())), small)
    values, slopes = jax.jvp(embedding.predict, (jnp.full(1, 2.0),), (jnp.ones(1),))
    np.testing.assert_allclose([values, slopes], np.outer([3, 1], small.graphs.n_edge))


def test_any_batch_works_directed_and_with_many_or_empty_graphs():
    sizes = np.array([3, 0] + [1] * 70)
    values = np.arange(73 * 2).reshape(73, 2, 1) - 4
    graphs = jraph.GraphsTuple(values, None, np.array([1, 1]), np.array([2, 0]), None, sizes, None)
    np.testing.assert_array_equal(
        mf.aggregate(values, graphs)[:3, :, 0], [[0, 0], [-4, -2], [0, 0]]
    )
    for reduction, first in {"sum": [-6, -3], "mean": [-2, -1], "max": [0, 1]}.items():
        expected = [first, [0, 0], *values[3:, :, 0]]
        np.testing.assert_allclose(mf.pool(values, graphs, reduction)[..., 0], expected)
    with pytest.raises(ValueError, match="one row for each node"):
        mf.pool(values[:5], graphs)
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        mf.aggregate(values, graphs, "means")


def test_one_pass_and_two_passes_give_one_gradient(small):
    def apply(params, graphs):
        return mf.pool(jnp.tanh(mf.aggregate(graphs.nodes @ params, graphs)), graphs)

    problem = mf.Problem(small, mf.Neuron(apply, lambda key, n: jax.random.normal(key, (n,))), 1.0)
    few = problem.initial_params(jax.random.key(0), 4)
    copies = tile_sizes().stored // (4 * problem.embedding.peak_size) + 1
    gradient = jax.jit(problem.target.risk_gradient)
    np.testing.assert_allclose(gradient(np.tile(few, (copies, 1)))[:4], gradient(few), atol=1e-6)
